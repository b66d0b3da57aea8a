"""The settings of Similarity Adaptive Search, and the searches and mixes that they name."""

import dataclasses
from typing import Literal, NamedTuple

from proposal_jax.core.settings import inference_field, validate_settings
from proposal_jax.errors import InputError
from proposal_jax.ops.color import COLOR_SPACES

_SUPERPIXEL_COUNT_BOUNDS = 2, 3000  # merging is quadratic in time and memory
_MAX_SEGMENT_COUNTS = {50: 1000, 100: 500, 150: 320, 300: 140}  # by Felzenszwalb's k


class SimilarityWeights(NamedTuple):
    """The weights of Eq. 4 to 7. Color and texture are 0 or 1; with neither, b1 is 0."""

    color: float = 0  # a1
    texture: float = 0  # a2
    size: float = 0  # b3
    fill: float = 0  # b4
    contour: float = 0  # of an additional cue: 1 minus the mean contour strength on a border
    linkage: float = 1  # b2, if `adaptive`; -1 reads d as a distance, which swaps D_L and D_H


MIXES = {
    "all": SimilarityWeights(color=1, texture=1, size=1, fill=1),
    "no_colour": SimilarityWeights(texture=1, size=1, fill=1),
    "all_mean": SimilarityWeights(color=1, texture=1, size=1, fill=1, linkage=0),
    "no_colour_mean": SimilarityWeights(texture=1, size=1, fill=1, linkage=0),
    "all_distance": SimilarityWeights(color=1, texture=1, size=1, fill=1, linkage=-1),
    "no_colour_distance": SimilarityWeights(texture=1, size=1, fill=1, linkage=-1),
    "size": SimilarityWeights(size=1),
    "fill": SimilarityWeights(fill=1),
    "balanced": SimilarityWeights(color=1, texture=1, size=4, fill=4),
    "contour": SimilarityWeights(size=1, fill=1, contour=0.7),
    "contour_strong": SimilarityWeights(size=1, fill=1, contour=2),
    "contour_size": SimilarityWeights(size=1, contour=1),
    "contour_colour": SimilarityWeights(color=1, size=2, fill=2, contour=3),
}


class SearchStrategy(NamedTuple):
    """A hierarchy for each color space, each level of superpixels and each mix."""

    spaces: tuple[str, ...]
    counts: tuple[int, ...]  # of superpixels at each level
    scales: tuple[int, ...]  # Felzenszwalb's k at each level
    mixes: tuple[str, ...]
    contour_weight: float = 0  # the color distance that a contour of strength 1 adds


SEARCHES = {
    "fast": SearchStrategy(("lab", "hsv"), (500, 250), (50, 100), ("balanced", "no_colour")),
    "quality": SearchStrategy(
        ("lab", "hsv", "rgi", "hue", "intensity"),
        (600, 300, 200, 100),
        (50, 100, 150, 300),
        ("all", "no_colour", "fill", "size"),
    ),
    "contours": SearchStrategy(
        ("lab", "hsv"),
        (450, 200),
        (100, 300),
        ("contour", "contour_strong", "contour_size", "contour_colour"),
        contour_weight=250,
    ),
}


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """Superpixel and merging settings. A field's help gives the paper's symbol, if any."""

    search: Literal["fast", "quality", "contours"] = inference_field(
        "fast",
        "The preset of color spaces, superpixel counts and mixes: fast, quality or contours.",
    )
    spaces: tuple[str, ...] = inference_field(
        (), f"Overrides the search's color spaces: {', '.join(COLOR_SPACES)}."
    )
    mixes: tuple[str, ...] = inference_field(
        (), f"Overrides the search's similarity weights: {', '.join(MIXES)}."
    )
    superpixel_counts: tuple[int, ...] = inference_field(
        (), "Overrides the search's maximum superpixel count at each level."
    )
    felzenszwalb: bool = inference_field(
        False, "Compute superpixels on the host, with scikit-image's felzenszwalb."
    )
    adaptive: bool = inference_field(
        True, "b2: use D_L and D_H too. Without them it is Selective Search."
    )
    sequential: bool = inference_field(
        False, "Merge one pair of regions at a time, as in the paper, not all mutually best pairs."
    )
    tighten: bool = inference_field(False, "Align each box with the finest superpixels.")
    keep_unaligned: bool = inference_field(False, "With tighten, keep each original box too.")
    expansions: tuple[int, ...] = inference_field(
        (), "Add each box extended over the superpixels at least these percentages inside it."
    )
    nms_threshold: float = inference_field(
        0.9, "NMS removes a box whose IoU with a selected box exceeds this.", (0.1, 0.99)
    )
    nms_penalty: float = inference_field(
        0.0, "The maximum Soft-NMS score decay for overlapping a selected box.", (0, 100)
    )

    def __post_init__(self) -> None:
        validate_settings(self)
        for field, choices in (("spaces", COLOR_SPACES), ("mixes", MIXES)):
            if unknown := [name for name in getattr(self, field) if name not in choices]:
                raise InputError(f"{field} must be among {', '.join(choices)}, not {unknown[0]!r}")
        for field, (low, high) in (
            ("superpixel_counts", _SUPERPIXEL_COUNT_BOUNDS),
            ("expansions", (1, 100)),
        ):
            values = list(getattr(self, field))
            if not all(low <= value <= high for value in values):
                raise InputError(f"{field} must each be from {low} to {high}, not {values}")
        strategy = self.strategy
        if self.felzenszwalb and len(strategy.counts) != len(strategy.scales):
            raise InputError(
                f"superpixel_counts must have one value for each k in {list(strategy.scales)}, "
                f"not {list(self.superpixel_counts)}"
            )

    @property
    def strategy(self) -> SearchStrategy:
        """The `search` preset, with the other settings' overrides applied."""
        search = SEARCHES[self.search]
        max_counts = tuple(_MAX_SEGMENT_COUNTS[scale] for scale in search.scales)
        counts = self.superpixel_counts or (max_counts if self.felzenszwalb else search.counts)
        return search._replace(
            spaces=self.spaces or search.spaces,
            counts=tuple(sorted(counts, reverse=True)),
            mixes=self.mixes or search.mixes,
        )

    @property
    def variant_count(self) -> int:
        """The number of boxes that each region gives."""
        return 1 + len(self.expansions) + (self.tighten and self.keep_unaligned)

    @property
    def needs_contours(self) -> bool:
        """Whether grouping reads a contour map."""
        return bool(self.strategy.contour_weight) or any(
            MIXES[name].contour for name in self.strategy.mixes
        )
