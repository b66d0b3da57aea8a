"""A minimal backbone, with a function that registers it for one test."""

import zlib

import flax.linen as nn
import numpy as np
import safetensors.numpy

from proposal_jax.networks.backbones.base import Backbone, OutputSpec
from proposal_jax.networks.backbones.registry import BACKBONES, BackboneSpec, PretrainedWeights
from proposal_jax.networks.layers import make_conv, mask_padding

CHANNELS = 3


class ToyBackbone(Backbone):
    output_specs = tuple(OutputSpec(stride, CHANNELS) for stride in (4, 8, 16))

    @nn.compact
    def extract_features(self, x, size):
        outputs = []
        for spec in self.output_specs:
            x = make_conv(CHANNELS, 3, f"conv{spec.stride}", stride=2 if outputs else 4)(x)
            x = mask_padding(nn.relu(x), size, spec.stride)
            outputs.append(x)
        return outputs


def register_toy_backbone(monkeypatch, weights_directory):
    """Writes random weights to `weights_directory`, and adds the row "toy"."""
    rng = np.random.default_rng(0)
    tensors = {}
    for spec in ToyBackbone.output_specs:
        weight = rng.normal(0, 0.3, (CHANNELS, CHANNELS, 3, 3))
        tensors[f"conv{spec.stride}.weight"] = weight.astype(np.float32)
        tensors[f"conv{spec.stride}.bias"] = np.full(CHANNELS, 0.1, np.float32)
    safetensors.numpy.save_file(tensors, weights_directory / "model.safetensors")
    checksum = zlib.crc32(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
    weights = PretrainedWeights("owner/toy", "a" * 40, 1, checksum)
    monkeypatch.setitem(BACKBONES, "toy", BackboneSpec("toy_backbone:ToyBackbone", weights))
