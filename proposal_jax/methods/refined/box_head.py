"""Predicts box deltas, their uncertainty and IoU from features sampled around a box."""

from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from proposal_jax.core.params import Params
from proposal_jax.methods.refined import geometry
from proposal_jax.methods.refined.fpn import PyramidFeatures
from proposal_jax.networks.layers import make_dense, make_predictor
from proposal_jax.ops.roi_align import FlatPyramid, sample_bilinear

IOU_EXPONENT = 3  # sigmoid(logit) estimates IoU to this power, which emphasizes tight boxes
BOX_PREDICTOR_NAME = "out"

_GRID_SIZE = 6
_GRID_SCALE = 1.25  # the grid's extent, relative to the box
_BORDER_OFFSETS = (-0.16, -0.07, -0.02, 0.02, 0.07, 0.16)  # across an edge, relative to the box
_BORDER_LINE_COUNT = 4  # along an edge
_HIDDEN_CHANNELS = 256


class BoxPredictions(NamedTuple):
    """The outputs of the `BoxHead`."""

    deltas: Float[Array, "n 4"]
    laplace_scales: Float[Array, "n 4"]  # the expected absolute error of `deltas`
    iou_logits: Float[Array, "n"]
    refined_iou_logits: Float[Array, "n"]  # of the box after applying `deltas`


def logits_to_iou(logits: Float[Array, "n"]) -> Float[Array, "n"]:
    """Returns the predicted IoU."""
    return jnp.exp(jax.nn.log_sigmoid(logits) / IOU_EXPONENT)


def _generate_border_points() -> Float[np.ndarray, "points 2"]:
    """Returns points on lines that cross the left, top, right and bottom edges of the unit box."""
    line_positions = (np.arange(_BORDER_LINE_COUNT) + 0.5) / _BORDER_LINE_COUNT
    left = np.stack(np.meshgrid(_BORDER_OFFSETS, line_positions), axis=-1).reshape(-1, 2)
    return np.concatenate([left, left[:, ::-1], 1 - left, 1 - left[:, ::-1]], dtype=np.float32)


def _generate_grid_points() -> Float[np.ndarray, "points 2"]:
    """Returns a regular grid that is centered on the unit box."""
    positions = 0.5 + _GRID_SCALE * np.linspace(-0.5, 0.5, _GRID_SIZE, dtype=np.float32)
    return np.stack(np.meshgrid(positions, positions), axis=-1).reshape(-1, 2)


class BoxHead(nn.Module):
    """An MLP on features sampled on a grid over a box and across its four edges."""

    @nn.compact
    def __call__(self, pyramid: PyramidFeatures, boxes: Float[Array, "n 4"]) -> BoxPredictions:
        sizes = geometry.get_box_sizes(boxes)[:, :2]
        # The geometric mean of the box's sides, in strides of the finest coarse level.
        scales = jnp.sqrt(sizes.prod(axis=1)) * pyramid.coarse.sides[0].astype(jnp.float32)
        levels = (scales > 11).astype(jnp.int32) + (scales > 26).astype(jnp.int32)

        def sample_features(features: FlatPyramid, points: np.ndarray) -> Array:
            x, y = (
                boxes[:, axis, None] + sizes[:, axis, None] * points[None, :, axis]
                for axis in (0, 1)
            )
            return sample_bilinear(features, levels, x, y).reshape(len(boxes), -1)

        grid_samples = sample_features(pyramid.coarse, _generate_grid_points())
        roi_features = make_dense(_HIDDEN_CHANNELS, "whole")(grid_samples)
        border_features = [
            make_dense(_HIDDEN_CHANNELS // 4, f"side{index}")(sample_features(pyramid.fine, points))
            for index, points in enumerate(np.split(_generate_border_points(), 4))
        ]
        margins = jnp.concatenate([boxes[:, :2], 1 - boxes[:, 2:]], axis=1)  # to the image's edges
        margins /= geometry.get_box_sizes(boxes)
        shape_features = [jnp.log(sizes) + 1, jnp.exp(-8 * margins), jax.nn.one_hot(levels, 3)]
        inputs = [nn.relu(roi_features), *map(nn.relu, border_features), *shape_features]
        hidden = nn.relu(make_dense(_HIDDEN_CHANNELS, "join")(jnp.concatenate(inputs, axis=1)))
        hidden += nn.relu(make_dense(_HIDDEN_CHANNELS, "think")(hidden))
        outputs = make_predictor(10, BOX_PREDICTOR_NAME)(hidden)
        laplace_scales = 0.008 + 0.1 * nn.softplus(outputs[:, 4:8])
        return BoxPredictions(
            0.1 * outputs[:, :4], laplace_scales, outputs[:, 8] - 1, outputs[:, 9] - 1
        )


def apply_box_head(
    params: Params, pyramid: PyramidFeatures, boxes: Float[Array, "n 4"]
) -> BoxPredictions:
    """Returns the predictions for normalized `boxes`."""
    return cast(BoxPredictions, BoxHead().apply({"params": params}, pyramid, boxes))
