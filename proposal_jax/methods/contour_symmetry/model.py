"""Builds a `Model` from the network, the region search and the edge scores."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.core.context import BuildContext
from proposal_jax.core.model import Model
from proposal_jax.core.params import Params
from proposal_jax.methods.budget import compute_budget
from proposal_jax.methods.contour_symmetry.edge_groups import (
    EdgeGroups,
    find_edge_groups,
    trim_groups,
)
from proposal_jax.methods.contour_symmetry.edge_score import (
    EdgeScoreTable,
    build_score_table,
    compute_edge_score,
)
from proposal_jax.methods.contour_symmetry.region_voting import (
    WeightedRegions,
    compute_region_vote,
    deduplicate_regions,
    weight_regions,
)
from proposal_jax.methods.contour_symmetry.settings import ContourSymmetrySettings
from proposal_jax.methods.contour_symmetry.sliding_windows import generate_windows
from proposal_jax.methods.partial import HashablePartial
from proposal_jax.methods.sas.model import TUNING_NOTE, configure_search_model
from proposal_jax.methods.sas.search import RegionCandidates, search_regions
from proposal_jax.networks.scsdn.model import Network
from proposal_jax.ops.boxes import clip_boxes
from proposal_jax.ops.edge_nms import suppress_non_maximum_edges
from proposal_jax.ops.platform import compute_power, map_rows, materialize

_SHARPEN_GAIN = 2
_SHARPEN_EXPONENT = 1.4
# Added before a logarithm, so that an empty box has a finite score.
_EDGE_SMOOTHING = 0.01  # per pixel of width plus height
_VOTE_SMOOTHING = 0.05


class ContourSymmetryFeatures(NamedTuple):
    """One image with its maps, regions and edge score tables."""

    image: UInt8[Array, "h w 3"]
    size: Int[Array, "2"]
    contour: Float[Array, "h w"]
    symmetry: Float[Array, "h w"]
    regions: WeightedRegions
    score_tables: tuple[EdgeScoreTable, ...]  # contour, then symmetry unless its weight is 0


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The method's stages for one choice of settings and backbone. Compares by value."""

    settings: ContourSymmetrySettings
    backbone: str

    @property
    def map_weights(self) -> tuple[float, ...]:
        """The exponent of each map's score."""
        symmetry_weight = self.settings.symmetry_weight
        return (1.0, symmetry_weight) if symmetry_weight else (1.0,)

    def extract_features(
        self, params: Params, image: Array, size: Array, labels: Array | None = None
    ) -> ContourSymmetryFeatures:
        """Returns both maps, their score tables, and the regions."""
        maps = self.predict_maps(params, image, size)
        contour, tables = self.build_score_tables(maps, size)
        regions = self.find_regions(image, size, contour, labels)
        return ContourSymmetryFeatures(image, size, maps[0], maps[1], regions, tables)

    def predict_maps(self, params: Params, image: Array, size: Array) -> tuple[Array, ...]:
        """Returns the network's contour and symmetry maps."""
        return Network(params, self.backbone).compute_maps(params, image, size)

    def build_score_tables(
        self, maps: tuple[Array, ...], size: Array
    ) -> tuple[Array, tuple[EdgeScoreTable, ...]]:
        """Returns the contour map after any sharpening, and a table per entry of `map_weights`."""
        contour, symmetry = maps
        if self.settings.sharpen:
            contour = _SHARPEN_GAIN * compute_power(contour, _SHARPEN_EXPONENT)
        strengths = materialize(jnp.stack([contour, symmetry][: len(self.map_weights)]))
        counts = (self.settings.edge_groups, self.settings.edge_groups // 2)[: len(strengths)]
        budget = compute_budget(contour.shape, size)

        def group_edges(strength: Array, count: Array) -> EdgeGroups:
            edges = materialize(suppress_non_maximum_edges(strength, size))
            return find_edge_groups(
                edges, budget.get_capacity(max(counts)), budget.get_limit(count)
            )

        # One mapped function compiles in half the time of two calls.
        groups = map_rows(group_edges, strengths, jnp.array(counts, jnp.int32))
        tables = [
            build_score_table(
                trim_groups(EdgeGroups(*rows), budget.get_capacity(count)),
                self.settings.path_length,
            )
            for count, *rows in zip(counts, *groups, strict=True)
        ]
        return strengths[0], tuple(tables)

    def find_regions(
        self, image: Array, size: Array, contour: Array, labels: Array | None = None
    ) -> WeightedRegions:
        """Runs the search, and returns `weight_candidates` of its regions."""
        regions = search_regions(image, size, self.settings, labels, contour)
        return self.weight_candidates(regions, image, size)

    def weight_candidates(
        self, regions: RegionCandidates, image: Array, size: Array
    ) -> WeightedRegions:
        """Returns `regions`, deduplicated if they vote or have several boxes each."""
        divisor = 2 if self.settings.region_weight else self.settings.variant_count
        if divisor == 1:
            return weight_regions(regions)
        capacity = -(-len(regions.boxes) // divisor)
        return materialize(
            deduplicate_regions(regions, capacity, compute_budget(image.shape, size))
        )

    def generate_candidates(
        self, features: ContourSymmetryFeatures
    ) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
        """Returns the regions' boxes followed by any sliding windows, and their valid mask."""
        settings = self.settings
        regions = features.regions
        if not settings.windows:
            return regions.boxes, regions.valid
        contour_table = features.score_tables[0]
        windows, valid = generate_windows(
            contour_table,
            features.size,
            settings.windows,
            compute_budget(features.image.shape, features.size),
            settings.nudges,
            settings.kappa,
        )
        boxes = jnp.concatenate([regions.boxes, windows.astype(jnp.float32)])
        return boxes, jnp.concatenate([regions.valid, valid])

    def score_boxes(
        self, features: ContourSymmetryFeatures, boxes: Float[Array, "n 4"]
    ) -> Float[Array, "n"]:
        """Returns the logarithm of the weighted product of the terms, for arbitrary boxes."""
        boxes = materialize(clip_boxes(boxes.astype(jnp.float32), features.size))
        terms = [
            weight * self._compute_log_score(table, jnp.round(boxes).astype(jnp.int32))
            for weight, table in zip(self.map_weights, features.score_tables, strict=True)
        ]
        if weight := self.settings.region_weight:
            vote = compute_region_vote(features.regions, boxes)
            terms.append(weight * jnp.log(vote + _VOTE_SMOOTHING))
        return sum(terms[1:], terms[0])

    def _compute_log_score(self, table: EdgeScoreTable, boxes: Int[Array, "n 4"]) -> Array:
        """Returns the logarithm of one map's score (Eq. 8), or of its sigmoid (Eq. 12)."""
        settings = self.settings
        is_product = settings.combination == "product"
        score = compute_edge_score(
            table,
            boxes,
            settings.kappa,
            subtract_center=settings.hollow,
            smoothing=_EDGE_SMOOTHING if is_product else 0,
        )
        return jnp.log(score) if is_product else jax.nn.log_sigmoid(score)


def get_scoring(model: Model) -> Scoring | None:
    """Returns the `Scoring` that computes `model.features`, or None for any other model."""
    bound_args = model.features.bound_args if isinstance(model.features, HashablePartial) else ()
    return next((argument for argument in bound_args if isinstance(argument, Scoring)), None)


def build_contour_symmetry_model(settings: ContourSymmetrySettings, context: BuildContext) -> Model:
    """Returns the method with these `settings`. Its `params` are the network's."""
    network = context.load_network(settings.network)
    scoring = Scoring(settings, network.architecture_name)
    training_data = network.trained_on.removesuffix("; no boxes")
    model = Model(
        network.params,
        features=HashablePartial(Scoring.extract_features, (scoring,)),
        candidates=HashablePartial(Scoring.generate_candidates, (scoring,)),
        scorer=HashablePartial(Scoring.score_boxes, (scoring,)),
        trained_on=f"{training_data}; {TUNING_NOTE}",
    )
    return configure_search_model(model, settings, context)
