"""Similarity Adaptive Search as a `Model`, with the randomized ranking of Selective Search."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.core.context import BuildContext
from proposal_jax.core.model import Model
from proposal_jax.errors import InputError
from proposal_jax.methods.partial import HashablePartial
from proposal_jax.methods.sas.search import RegionCandidates, search_regions
from proposal_jax.methods.sas.settings import SearchSettings
from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.indexing import gather_rows
from proposal_jax.ops.nms import SoftNms
from proposal_jax.ops.platform import get_block_sizes, map_chunks

_PRNG_IMPLEMENTATION = "threefry2x32"  # explicit, so that no JAX option changes the ranking
_PENALTY_START_IOU = 0.4  # Soft-NMS ignores a lower IoU, since objects overlap too
TUNING_NOTE = "hyperparameters were tuned on the ground-truth boxes of VOC2007 val"


class SasFeatures(NamedTuple):
    """One image and its scored regions."""

    image: UInt8[Array, "h w 3"]
    size: Int[Array, "2"]
    regions: RegionCandidates
    region_scores: Float[Array, "n"]


def compute_depth_scores(
    params: Mapping[str, Array], regions: RegionCandidates
) -> Float[Array, "n"]:
    """Returns -log(depth * u) for each region, where u is uniform on (0, 1]."""
    key = jax.random.wrap_key_data(params["key"], impl=_PRNG_IMPLEMENTATION)
    uniform = 1 - jax.random.uniform(key, regions.depth.shape, jnp.float32)
    return -jnp.log(jnp.maximum(regions.depth, 1).astype(jnp.float32) * uniform)


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The stages of `sas` for one choice of settings. Compares by value."""

    settings: SearchSettings

    def extract_features(
        self, params: Mapping[str, Array], image: Array, size: Array, labels: Array | None = None
    ) -> SasFeatures:
        """Returns every region and its score."""
        regions = search_regions(image, size, self.settings, labels)
        return SasFeatures(image, size, regions, compute_depth_scores(params, regions))

    def get_candidates(self, features: SasFeatures) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
        """Returns the regions' boxes and their valid mask."""
        return features.regions.boxes, features.regions.valid

    def score_boxes(self, features: SasFeatures, boxes: Float[Array, "n 4"]) -> Float[Array, "n"]:
        """Returns the score of the region with the highest IoU; ties go to the higher score."""
        if boxes is features.regions.boxes:  # NMS keeps the best of duplicates, so skip matching
            return features.region_scores
        scores, order = jax.lax.top_k(features.region_scores, len(features.region_scores))
        region_boxes = gather_rows(features.regions.boxes, order)

        def score_chunk(chunk: Array) -> Array:
            iou = box_iou(chunk, region_boxes)
            return jnp.where(
                iou.max(axis=1) > 0, gather_rows(scores, iou.argmax(axis=1)), scores[-1]
            )

        return map_chunks(score_chunk, boxes, get_block_sizes().box_matching)


def configure_search_model(model: Model, settings: SearchSettings, context: BuildContext) -> Model:
    """Returns `model` with the selection and superpixel options of a method that runs a search."""
    segmenter = None
    if settings.felzenszwalb:
        strategy = settings.strategy
        segmenter = HashablePartial(
            context.segment_felzenszwalb, (strategy.spaces, strategy.scales)
        )
    return model.replace(
        select=SoftNms(settings.nms_threshold, settings.nms_penalty, _PENALTY_START_IOU),
        settings=settings,
        accepts_superpixels=True,
        segmenter=segmenter,
        uses_size_buckets=True,
    )


def build_sas_model(settings: SearchSettings, context: BuildContext) -> Model:
    """Returns the method `sas`.

    Raises:
        InputError: if `settings` select a search or a mix that needs a contour map.
    """
    if settings.needs_contours:
        raise InputError(
            f"sas has no contours, but search={settings.search!r} with "
            f"mixes={list(settings.strategy.mixes)} needs them; use the method contour_symmetry"
        )
    grouping = Grouping(settings)
    model = Model(
        {"key": jax.random.key_data(jax.random.key(0, impl=_PRNG_IMPLEMENTATION))},
        features=HashablePartial(Grouping.extract_features, (grouping,)),
        candidates=HashablePartial(Grouping.get_candidates, (grouping,)),
        scorer=HashablePartial(Grouping.score_boxes, (grouping,)),
        trained_on=f"no images; {TUNING_NOTE}",
    )
    return configure_search_model(model, settings, context)
