import os
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from backbone_references import ACTIVATIONS_PATH, make_test_image, summarize_features

import proposal_jax as pj
from proposal_jax.networks.backbones.base import init_backbone_params
from proposal_jax.networks.backbones.registry import BACKBONES, build_backbone
from proposal_jax.networks.scsdn.settings import get_backbone_name
from proposal_jax.registry import load_backbone

MOBILENET_WEIGHTS = BACKBONES["mobilenet_v3"].weights


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_any_row_outputs_declared_shapes(name):
    backbone = build_backbone(name)
    params = jax.eval_shape(lambda: init_backbone_params(backbone, jax.random.key(0)))
    image = np.zeros((64, 96, 3), np.uint8)
    outputs = jax.eval_shape(backbone.apply, {"params": params}, image, np.int32([64, 96]))
    specs = backbone.output_specs
    expected = [(64 // spec.stride, 96 // spec.stride, spec.channels) for spec in specs]
    assert [output.shape for output in outputs] == expected
    strides = [spec.stride for spec in specs]
    assert strides == [strides[0] * 2**level for level in range(len(strides))]
    assert strides[0] in (1, 2, 4)
    assert strides[-1] in (16, 32)


@pytest.mark.parametrize("network_name", ["light", pytest.param("vgg16", marks=pytest.mark.slow)])
def test_backbone_padded_image_matches_timm(network_name, request):
    if network_name == "vgg16":
        request.getfixturevalue("data_dir")  # a large download, so only with the real data
    name = get_backbone_name(network_name)
    backbone = build_backbone(name)
    image = make_test_image(network_name)
    padded_image = np.full((64, 96, 3), 200, np.uint8)
    padded_image[: image.shape[0], : image.shape[1]] = image
    size = np.array(image.shape[:2], np.int32)
    outputs = jax.jit(backbone.apply)({"params": load_backbone(name)}, padded_image, size)
    with np.load(ACTIVATIONS_PATH) as summaries:
        for level, spec in enumerate(backbone.output_specs):
            features = np.asarray(outputs[level])
            height, width = -(-size // spec.stride)
            actual = summarize_features(features[:height, :width])
            expected = summaries[f"{network_name}{level}"]
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
            assert not features[height:].any()
            assert not features[:, width:].any()


@pytest.fixture(scope="module")
def tensors():
    load_backbone("mobilenet_v3")  # downloads the file unless it is cached
    path = huggingface_hub.hf_hub_download(
        MOBILENET_WEIGHTS.repository, "model.safetensors", revision=MOBILENET_WEIGHTS.revision
    )
    return safetensors.numpy.load_file(path)


@pytest.mark.parametrize("subdirectory", ["", "mobilenetv3_large_100.ra_in1k"])
def test_load_network_trunk_dir_matches_hub(tensors, subdirectory, tmp_path):
    (tmp_path / subdirectory).mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, tmp_path / subdirectory / "model.safetensors")
    actual = pj.load_network(trunk_dir=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, actual.params, pj.load_network().params)


def test_load_network_invalid_weights_raises(tensors, tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(pj.InputError, match=r"has no model\.safetensors; download it from https"):
        pj.load_network(trunk_dir=tmp_path)
    safetensors.numpy.save_file(tensors | {"bn1.bias": tensors["bn1.bias"] + 1}, path)
    with pytest.raises(pj.InputError, match=r"model\.safetensors: is damaged, or is not the file"):
        pj.load_network(trunk_dir=tmp_path)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(pj.InputError, match=r"model\.safetensors: cannot read the backbone"):
        pj.load_network(trunk_dir=tmp_path)


@pytest.mark.slow
def test_maps_command_offline_names_download(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "proposal_jax", "maps", "a.jpg", f"--draw={tmp_path}/a.png"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    url_suffix = f"ra_in1k/resolve/{MOBILENET_WEIGHTS.revision}/model.safetensors (22 MB)"
    for expected in (url_suffix, "trunk_dir", "cascade"):
        assert expected in result.stderr
