"""Builds a `Model` from the cascade's two stages."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.core.context import BuildContext
from proposal_jax.core.model import Model
from proposal_jax.core.params import validate_shapes
from proposal_jax.methods.cascade import stage1, stage2
from proposal_jax.methods.cascade.features import compute_gradient_mosaic, get_channel_count
from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.methods.partial import HashablePartial


class CascadeWeights(NamedTuple):
    """The learned arrays, as a checkpoint stores them."""

    filters: Float[np.ndarray, "sizes channels k k"]  # w_k, for features in 0..255
    biases: Float[np.ndarray, "sizes"]
    calibration: Float[np.ndarray, "sizes terms"]  # z_k, then e_k
    trained: Bool[np.ndarray, "sizes"]  # False where a size had too few positives


class CascadeParams(NamedTuple):
    """`CascadeWeights`, in the layout that inference uses."""

    kernels: stage1.Kernels
    biases: Float[Array, "sizes"]
    calibration: Float[Array, "sizes terms"]
    trained: Bool[Array, "sizes"]
    nearest_trained_size: Int[Array, "levels levels"]


class CascadeFeatures(NamedTuple):
    """One image and its filter responses."""

    image: UInt8[Array, "h w 3"]
    size: Int[Array, "2"]
    responses: Float[Array, "segments rows columns"]
    params: CascadeParams


class WindowCandidates(NamedTuple):
    """The windows that pass stage I, with their stage II inputs."""

    boxes: Float[Array, "... n 4"]
    valid: Bool[Array, "... n"]
    size_index: Int[Array, "... n"]
    responses: Float[Array, "... n segments"]


@dataclasses.dataclass(frozen=True)
class Cascade:
    """The cascade's stages for one choice of settings. Compares by value."""

    settings: CascadeSettings

    @functools.cached_property
    def layout(self) -> Layout:
        """The static tables of the mosaic."""
        return Layout(self.settings)

    def make_params(self, weights: CascadeWeights) -> CascadeParams:
        """Quantizes the filters, and transfers `weights` to the device."""
        nearest_size = stage2.find_nearest_trained_sizes(weights.trained, self.layout)
        arrays = weights.biases, weights.calibration, weights.trained, nearest_size
        kernels = stage1.quantize_filters(weights.filters, self.layout)
        return CascadeParams(kernels, *jax.device_put(arrays))

    def extract_features(self, params: CascadeParams, image: Array, size: Array) -> CascadeFeatures:
        """Returns every filter's response at every position."""
        mosaic = compute_gradient_mosaic(image, size, self.layout)
        responses = stage1.compute_responses(mosaic, params.kernels, self.layout)
        return CascadeFeatures(image, size, responses, params)

    def generate_candidates(
        self, features: CascadeFeatures
    ) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
        """Returns the boxes that pass stage I, and their valid mask."""
        windows = stage1.select_windows(features.responses.sum(axis=0), features.size, self.layout)
        boxes = self.layout.compute_boxes(features.size, windows.size_index, windows.position)
        return boxes, windows.valid & features.params.trained[windows.size_index]

    def score_boxes(
        self, features: CascadeFeatures, boxes: Float[Array, "n 4"]
    ) -> Float[Array, "n"]:
        """Returns the stage II score of arbitrary boxes."""
        inputs = self.get_stage2_inputs(features, boxes)
        return stage2.calibrate_responses(features.params.calibration, *inputs)

    def get_stage2_inputs(
        self, features: CascadeFeatures, boxes: Float[Array, "n 4"]
    ) -> tuple[Int[Array, "n"], Float[Array, "n segments"]]:
        """Returns the size index k and the responses v of the window nearest each box."""
        params = features.params
        size_index, position = stage2.find_nearest_windows(
            boxes, features.size, params.nearest_trained_size, self.layout
        )
        row, column = (jnp.asarray(self.layout.response_origins)[size_index] + position).T
        responses = features.responses[:, row, column].T * params.kernels.scale[size_index, None]
        return size_index, responses + params.biases[size_index, None] / self.settings.segments

    def extract_windows(self, features: CascadeFeatures) -> WindowCandidates:
        """Returns the candidates together with their stage II inputs."""
        boxes, valid = self.generate_candidates(features)
        return WindowCandidates(boxes, valid, *self.get_stage2_inputs(features, boxes))


def build_cascade_model(settings: CascadeSettings, context: BuildContext) -> Model:
    """Returns the cascade whose `CascadeWeights` are `context.arrays`."""
    cascade = Cascade(settings)
    size_count = len(cascade.layout.sizes)
    kernel_size = cascade.layout.kernel_size
    expected_shapes = {
        "filters": (size_count, get_channel_count(settings), kernel_size, kernel_size),
        "biases": (size_count,),
        "calibration": (size_count, settings.segments + 1),
        "trained": (size_count,),
    }
    validate_shapes(context.arrays, expected_shapes)
    return Model(
        cascade.make_params(CascadeWeights(**context.arrays)),
        features=HashablePartial(Cascade.extract_features, (cascade,)),
        candidates=HashablePartial(Cascade.generate_candidates, (cascade,)),
        scorer=HashablePartial(Cascade.score_boxes, (cascade,)),
        settings=settings,
        trained_on=context.trained_on,
    )
