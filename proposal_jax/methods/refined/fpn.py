"""The feature pyramid network, with an anchor-free dense box predictor on its coarse levels."""

from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from proposal_jax.core.params import Params
from proposal_jax.methods.refined import geometry
from proposal_jax.networks.backbones.base import Backbone, FeatureMaps, OutputSpec
from proposal_jax.networks.layers import make_conv, make_dense, make_predictor, upsample_2x
from proposal_jax.ops.platform import PRECISION
from proposal_jax.ops.roi_align import FlatPyramid, flatten_pyramid

ANCHOR_SCALE = 6  # an anchor point predicts objects whose side is about this many strides
PYRAMID_STRIDES = (4, 8, 16, 32)
_FINE_STRIDES = PYRAMID_STRIDES[:-1]
_COARSE_STRIDES = PYRAMID_STRIDES[1:]
_FINE_CHANNELS = 16
_COARSE_CHANNELS = 32

DENSE_PREDICTOR_NAMES = {stride: f"out{stride}" for stride in _COARSE_STRIDES}


class _Level(NamedTuple):
    channels: int
    conv_count: int


_LEVELS = {4: _Level(24, 0), 8: _Level(48, 1), 16: _Level(96, 2), 32: _Level(128, 2)}


class PyramidFeatures(NamedTuple):
    """The outputs of the `FeaturePyramidNetwork` for one image."""

    coarse: FlatPyramid  # strides 8, 16 and 32, for sampling a box's interior
    fine: FlatPyramid  # strides 4, 8 and 16, for sampling its borders
    boxes: Float[Array, "anchors 4"]  # the box that every anchor point predicts
    iou_logits: Float[Array, "anchors"]


def generate_anchor_points(
    input_side: int,
) -> tuple[Float[np.ndarray, "anchors 2"], Float[np.ndarray, "anchors"]]:
    """Returns the normalized positions and strides, in the order of `PyramidFeatures.boxes`."""
    lengths = [input_side // stride for stride in _COARSE_STRIDES]
    points = [np.indices((length, length))[::-1].reshape(2, -1).T / length for length in lengths]
    strides = [np.full(length * length, 1 / length) for length in lengths]
    return np.concatenate(points, dtype=np.float32), np.concatenate(strides, dtype=np.float32)


class FeaturePyramidNetwork(nn.Module):
    """Merges a backbone's feature maps top-down, and predicts a box at every anchor point."""

    @nn.compact
    def __call__(self, feature_maps: FeatureMaps) -> PyramidFeatures:
        """Takes the result of `extract_backbone_features`."""
        levels: dict[int, Array] = {}
        for stride, features in zip(PYRAMID_STRIDES[::-1], feature_maps[::-1], strict=True):
            channels, conv_count = _LEVELS[stride]
            x = make_dense(channels, f"lateral{stride}")(features)
            if levels:
                x += upsample_2x(make_dense(channels, f"down{stride}")(levels[2 * stride]))
            for index in range(conv_count):
                x += make_conv(channels, 3, f"mix{stride}_{index}")(nn.relu(x)) / 2
            levels[stride] = nn.relu(x)

        def project_levels(prefix: str, strides: tuple[int, ...], channels: int) -> FlatPyramid:
            return flatten_pyramid(
                [make_dense(channels, f"{prefix}{stride}")(levels[stride]) for stride in strides]
            )

        coarse = project_levels("coarse", _COARSE_STRIDES, _COARSE_CHANNELS)
        fine = project_levels("fine", _FINE_STRIDES, _FINE_CHANNELS)
        outputs = jnp.concatenate(
            [
                make_predictor(5, name)(levels[stride]).reshape(-1, 5)
                for stride, name in DENSE_PREDICTOR_NAMES.items()
            ]
        )  # [anchors, 5]: center offset, log size, IoU logit
        anchor_points, anchor_strides = generate_anchor_points(get_input_side(feature_maps))
        anchor_sizes = jnp.asarray(ANCHOR_SCALE * anchor_strides[:, None])
        boxes = geometry.box_cxcywh_to_xyxy(
            anchor_points + anchor_sizes / 4 * outputs[:, :2],
            anchor_sizes * jnp.exp(jnp.clip(outputs[:, 2:4] / 2, -3, 3)),
        )
        return PyramidFeatures(coarse, fine, boxes, outputs[:, 4] - 3)


def apply_fpn(params: Params, feature_maps: FeatureMaps) -> PyramidFeatures:
    """Returns the pyramid on the result of `extract_backbone_features`."""
    return cast(PyramidFeatures, FeaturePyramidNetwork().apply({"params": params}, feature_maps))


def get_input_side(feature_maps: FeatureMaps) -> int:
    """Returns the side of the image that `extract_backbone_features` was given."""
    return PYRAMID_STRIDES[0] * len(feature_maps[0])


def get_input_channels(backbone: Backbone) -> list[int]:
    """Returns the channel counts of the result of `extract_backbone_features`."""
    channel_counts = [
        spec.channels + sum(layer.channels for layer in spec.hidden_layers)
        for spec in _get_pyramid_specs(backbone)
    ]
    return channel_counts + channel_counts[-1:] * (len(PYRAMID_STRIDES) - len(channel_counts))


def extract_backbone_features(
    backbone: Backbone, params: Params, image: UInt8[Array, "side side 3"]
) -> FeatureMaps:
    """Returns a normalized feature map for every stride in `PYRAMID_STRIDES`.

    It concatenates the backbone's output and its `hidden_layers` at that stride. If the backbone
    ends at stride 16, max pooling gives the last one.
    """
    specs = _get_pyramid_specs(backbone)
    hidden_names = {layer.name for spec in specs for layer in spec.hidden_layers}
    result: Any = backbone.apply(
        {"params": params},
        image,
        jnp.asarray(image.shape[:2], jnp.int32),
        capture_intermediates=lambda module, _: module.name in hidden_names,
    )
    outputs, variables = result
    feature_maps = []
    for spec, output in zip(specs, outputs[-len(specs) :], strict=True):
        parts = [output / spec.activation_std]
        for layer in spec.hidden_layers:
            (hidden,) = variables["intermediates"][layer.name]["__call__"]
            parts.append(_rms_normalize(backbone.activate_hidden_layer(hidden)))
        feature_maps.append(jnp.concatenate(parts, axis=2))
    if len(feature_maps) < len(PYRAMID_STRIDES):
        feature_maps.append(nn.max_pool(feature_maps[-1], (2, 2), (2, 2)))
    return feature_maps


def _get_pyramid_specs(backbone: Backbone) -> list[OutputSpec]:
    return [spec for spec in backbone.output_specs if spec.stride in PYRAMID_STRIDES]


def _rms_normalize(x: Float[Array, "h w c"]) -> Float[Array, "h w c"]:
    channels = x.shape[2]
    squared_norms = jnp.matmul(x * x, jnp.ones((channels, 1)), precision=PRECISION)
    return x * jax.lax.rsqrt(squared_norms / channels + 1e-3)
