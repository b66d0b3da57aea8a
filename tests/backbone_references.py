"""Writes timm's activations for one small image, for `networks/test_backbones.py`.

It requires `torch` and `timm`, which the project does not:  python tests/backbone_references.py
"""

from pathlib import Path

import numpy as np

ACTIVATIONS_PATH = Path(__file__).parent / "stored" / "trunk_activations.npz"
# Odd sides test MobileNet's borders. timm's VGG drops an odd last row, which `Vgg16` keeps.
IMAGE_SHAPES = {"light": (45, 71), "vgg16": (48, 80)}


def make_test_image(network_name):
    rows, columns, channels = np.indices((*IMAGE_SHAPES[network_name], 3))
    values = rows * rows + 3 * rows * columns + 80 * channels * (columns // 9)
    return (values % 256).astype(np.uint8)


def summarize_features(features):
    """Returns the mean of every channel and of every position of `[h, w, c]` features."""
    return np.concatenate([features.mean(axis=(0, 1)), features.mean(axis=2).ravel()])


def main():
    import timm
    import torch

    summaries = {}
    for network_name, model_name, module_name, output_indices in (
        ("light", "mobilenetv3_large_100.ra_in1k", "blocks", (0, 1, 2, 4, 5)),
        ("vgg16", "vgg16.tv_in1k", "features", (3, 8, 15, 22, 29)),
    ):
        model = timm.create_model(model_name, pretrained=True).eval()
        for level, output_index in enumerate(output_indices):

            def record_output(module, inputs, output, key=f"{network_name}{level}"):
                summaries[key] = summarize_features(output[0].permute(1, 2, 0).numpy())

            module = model.get_submodule(f"{module_name}.{output_index}")
            module.register_forward_hook(record_output)
        config = model.pretrained_cfg
        pixels = (make_test_image(network_name) / 255 - config["mean"]) / config["std"]
        with torch.no_grad():
            model.forward_features(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    np.savez_compressed(ACTIVATIONS_PATH, **summaries)


if __name__ == "__main__":
    main()
