"""Builds a `Model` from the cascade, the FPN and the box head."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.core.context import BuildContext
from proposal_jax.core.model import Model
from proposal_jax.core.params import Params
from proposal_jax.methods.cascade.model import Cascade, CascadeFeatures, build_cascade_model
from proposal_jax.methods.partial import HashablePartial
from proposal_jax.methods.refined import geometry
from proposal_jax.methods.refined.box_head import BoxPredictions, apply_box_head, logits_to_iou
from proposal_jax.methods.refined.fpn import PyramidFeatures, apply_fpn, extract_backbone_features
from proposal_jax.methods.refined.params import (
    BACKBONE_KEY,
    BOX_HEAD_KEY,
    CASCADE_KEY,
    FPN_KEY,
    is_head_array,
    unflatten_head,
)
from proposal_jax.methods.refined.settings import RefinedSettings
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.nms import PaddedProposals, SoftNms, select_top_k
from proposal_jax.ops.platform import compute_power, get_block_sizes, map_chunks, materialize
from proposal_jax.ops.resize import resize_square

_PASS_NMS = SoftNms(iou_threshold=0.9, penalty=0.5)  # before every pass
_PENALTY_START_IOU = 0.5  # the final Soft-NMS ignores a lower IoU, since objects overlap too
_CONSENSUS_BOX_COUNT = 256  # the dense predictions that vote for a box
_CONSENSUS_EXPONENT = 0.2
_STABILITY_EXPONENT = 0.3
_SAMPLING_EXPONENT = 3  # a box gets variants in proportion to this power of its score
_JITTER_SCALE = 0.7  # of the variants, relative to the predicted Laplace scales


class RefinedFeatures(NamedTuple):
    """One image's features for all three stages."""

    image: UInt8[Array, "h w 3"]
    size: Int[Array, "2"]
    cascade: CascadeFeatures
    pyramid: PyramidFeatures
    consensus_boxes: PaddedProposals  # the highest-scoring dense predictions
    box_head_params: Params


def _get_pixel_scale(features: RefinedFeatures) -> Float[Array, "1 4"]:
    """Returns the factors that convert normalized boxes to pixels."""
    return jnp.tile(features.size[::-1], 2).astype(jnp.float32)[None]


def _predict_in_chunks(features: RefinedFeatures, boxes: Float[Array, "n 4"]) -> BoxPredictions:
    predict = functools.partial(apply_box_head, features.box_head_params, features.pyramid)
    return map_chunks(predict, boxes, get_block_sizes().box_head)


def _get_dense_proposals(pyramid: PyramidFeatures) -> PaddedProposals:
    return PaddedProposals(
        geometry.clip_normalized_boxes(pyramid.boxes),
        logits_to_iou(pyramid.iou_logits),
        jnp.isfinite(pyramid.iou_logits),
    )


def _compute_consensus_score(
    features: RefinedFeatures, boxes: Float[Array, "n 4"]
) -> Float[Array, "n"]:
    """Returns the agreement with confident dense predictions, which make other errors."""
    voters = features.consensus_boxes
    agreement = box_iou(voters.boxes, boxes) * jnp.maximum(voters.scores, 0)[:, None]
    return compute_power(agreement.max(axis=0) + 0.05, _CONSENSUS_EXPONENT)


def _generate_quasirandom_logistic_noise(count: int) -> Float[np.ndarray, "count 4"]:
    """Returns low-discrepancy logistic noise, from Roberts's sequence."""
    root = max(np.roots([1, 0, 0, 0, -1, -1]).real)
    uniform = (0.5 + np.arange(1, count + 1)[:, None] / root ** np.arange(1, 5)) % 1
    return np.log((uniform + 0.02) / (1.02 - uniform)).astype(np.float32)


def _sample_variants(
    proposals: PaddedProposals, laplace_scales: Float[Array, "n 4"], count: int
) -> tuple[Float[Array, "count 4"], Bool[Array, "count"]]:
    """Returns jittered copies of `proposals`, chosen by systematic resampling."""
    weights = jnp.where(proposals.valid, compute_power(proposals.scores, _SAMPLING_EXPONENT), 0)
    cumulative = jnp.cumsum(jnp.round(4096 * weights).astype(jnp.int32)).astype(jnp.float32)
    thresholds = (jnp.arange(count, dtype=jnp.float32) + 0.5) / count * cumulative[-1]
    parent_indices = jnp.searchsorted(cumulative, thresholds, method="compare_all")
    noise = _generate_quasirandom_logistic_noise(count)
    deltas = _JITTER_SCALE * gather_rows(laplace_scales, parent_indices) * noise
    boxes = geometry.apply_deltas(gather_rows(proposals.boxes, parent_indices), deltas)
    return boxes, gather_rows(proposals.valid, parent_indices)


@dataclasses.dataclass(frozen=True)
class Refiner:
    """The stages of `refined`. They take and return pixels, and use normalized boxes inside."""

    settings: RefinedSettings

    def extract_features(self, params: Params, image: Array, size: Array) -> RefinedFeatures:
        """Returns the cascade's responses and the feature pyramid."""
        resized = resize_square(image, size, self.settings.input_side).transpose(2, 0, 1)
        feature_maps = extract_backbone_features(
            build_backbone(self.settings.backbone),
            params[BACKBONE_KEY],
            materialize(jnp.round(resized).astype(jnp.uint8)),
        )
        pyramid = apply_fpn(params[FPN_KEY], feature_maps)
        cascade_features = Cascade(self.settings).extract_features(params[CASCADE_KEY], image, size)
        consensus_boxes = select_top_k(_get_dense_proposals(pyramid), _CONSENSUS_BOX_COUNT)
        return RefinedFeatures(
            image, size, cascade_features, pyramid, consensus_boxes, params[BOX_HEAD_KEY]
        )

    def _select_initial_proposals(self, features: RefinedFeatures) -> PaddedProposals:
        dense_proposals = _get_dense_proposals(features.pyramid)
        parts = [_PASS_NMS(dense_proposals, self.settings.cell_boxes)]
        if self.settings.cascade_boxes:
            cascade = Cascade(self.settings)
            boxes, valid = cascade.generate_candidates(features.cascade)
            scores = cascade.score_boxes(features.cascade, boxes)
            windows = PaddedProposals(boxes / _get_pixel_scale(features), scores, valid)
            parts.append(select_top_k(windows, self.settings.cascade_boxes))
        return PaddedProposals(*map(jnp.concatenate, zip(*parts, strict=True)))

    def generate_candidates(
        self, features: RefinedFeatures
    ) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
        """Returns the boxes of every regression pass, and variants of the last pass's boxes."""
        proposals = self._select_initial_proposals(features)
        candidates = []
        for pass_index in range(self.settings.passes):
            if pass_index:
                keep_count = -(-len(proposals.boxes) // 2)
                proposals = _PASS_NMS(proposals, keep_count)
            predictions = _predict_in_chunks(features, proposals.boxes)
            boxes = geometry.apply_deltas(proposals.boxes, predictions.deltas)
            candidates.append((boxes, proposals.valid))
            ious = logits_to_iou(predictions.refined_iou_logits)
            scores = ious * _compute_consensus_score(features, boxes)
            proposals = PaddedProposals(boxes, scores, proposals.valid)
        if variant_count := self.settings.variants:
            candidates.append(
                _sample_variants(proposals, predictions.laplace_scales, variant_count)
            )
        boxes, valid = map(jnp.concatenate, zip(*candidates, strict=True))
        return boxes * _get_pixel_scale(features), valid

    def score_boxes(
        self, features: RefinedFeatures, boxes: Float[Array, "n 4"]
    ) -> Float[Array, "n"]:
        """Returns the predicted IoU, lowered for large deltas and for a low consensus score."""
        boxes = geometry.clip_normalized_boxes(boxes / _get_pixel_scale(features))
        predictions = _predict_in_chunks(features, boxes)
        stability = jnp.maximum(1 - jnp.abs(predictions.deltas).sum(axis=1), 0.1)
        return (
            logits_to_iou(predictions.iou_logits)
            * compute_power(stability, _STABILITY_EXPONENT)
            * _compute_consensus_score(features, boxes)
        )

    def regress_boxes(
        self, features: RefinedFeatures, boxes: Float[Array, "n 4"]
    ) -> Float[Array, "n 4"]:
        """Returns `boxes` after all regression passes."""
        boxes = geometry.clip_normalized_boxes(boxes / _get_pixel_scale(features))
        for _ in range(self.settings.passes):
            boxes = geometry.apply_deltas(boxes, _predict_in_chunks(features, boxes).deltas)
        return boxes * _get_pixel_scale(features)


def build_refined_model(settings: RefinedSettings, context: BuildContext) -> Model:
    """Returns the cascade and the head whose arrays are `context.arrays`."""
    cascade_arrays = {
        name: array for name, array in context.arrays.items() if not is_head_array(name)
    }
    cascade_model = build_cascade_model(settings, context._replace(arrays=cascade_arrays))
    params = unflatten_head(build_backbone(settings.backbone), context.arrays)
    params[CASCADE_KEY] = cascade_model.params
    params[BACKBONE_KEY] = context.load_backbone(settings.backbone)
    refiner = Refiner(settings)
    return cascade_model.replace(
        params=jax.device_put(params),
        features=HashablePartial(Refiner.extract_features, (refiner,)),
        candidates=HashablePartial(Refiner.generate_candidates, (refiner,)),
        scorer=HashablePartial(Refiner.score_boxes, (refiner,)),
        select=SoftNms(settings.nms_threshold, settings.nms_penalty, _PENALTY_START_IOU),
        box_regressor=HashablePartial(Refiner.regress_boxes, (refiner,)),
    )
