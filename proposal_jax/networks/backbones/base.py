"""The interface of a backbone.

A backbone maps one padded image and its true size to a list of feature maps, finest first, which
are zero in the padding. Layers have the names of timm's weight files, and batch normalization is
folded into the preceding convolution.
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from proposal_jax.core.params import Params
from proposal_jax.networks.layers import mask_padding

MAX_STRIDE = 32

_IMAGENET_MEAN = 255 * np.array([[[0.485, 0.456, 0.406]]], np.float32)
_IMAGENET_STD = 255 * np.array([[[0.229, 0.224, 0.225]]], np.float32)

FeatureMaps = list[Float[Array, "_ _ _"]]


class HiddenLayer(NamedTuple):
    """A convolution inside the backbone, whose output a head may read."""

    name: str
    channels: int


class OutputSpec(NamedTuple):
    """One feature map of a backbone.

    Attributes:
        stride: the pixels between adjacent positions.
        channels: the size of its last axis.
        activation_std: its approximate standard deviation on natural images. Heads divide by it,
            so that one learning rate suits every backbone.
        center_offset: the pixel coordinate on which the first position is centered.
        hidden_layers: wider layers at the same stride, if the feature map is a narrow bottleneck.
    """

    stride: int
    channels: int
    activation_std: float = 1
    center_offset: float = 0
    hidden_layers: tuple[HiddenLayer, ...] = ()


class Backbone(nn.Module):
    """A subclass sets `output_specs` and implements `extract_features`.

    Attributes:
        output_specs: one for every feature map, finest first. The strides start at 4 or less,
            double from one to the next, and end at 16 or 32.
    """

    output_specs: ClassVar[tuple[OutputSpec, ...]]

    def __call__(self, image: UInt8[Array, "h w 3"], size: Int[Array, "2"]) -> FeatureMaps:
        """Returns the feature maps. The sides of `image` must be multiples of the last stride."""
        pixels = (image.astype(jnp.float32) - _IMAGENET_MEAN) / _IMAGENET_STD
        return self.extract_features(mask_padding(pixels, size, 1), size)

    def extract_features(self, x: Float[Array, "h w 3"], size: Int[Array, "2"]) -> FeatureMaps:
        """Returns the feature maps of normalized pixels."""
        raise NotImplementedError

    @staticmethod
    def get_norm_name(layer_name: str) -> str | None:
        """Returns the name of the batch normalization after a convolution, if there is one."""
        return None

    @staticmethod
    def activate_hidden_layer(x: Array) -> Array:
        """Applies the activation function that follows the `hidden_layers`."""
        return nn.relu(x)


def init_backbone_params(backbone: Backbone, key: Array) -> Params:
    """Returns random parameters for `backbone`."""
    image = jnp.zeros((MAX_STRIDE, MAX_STRIDE, 3), jnp.uint8)
    return dict(backbone.init(key, image, jnp.array(image.shape[:2]))["params"])
