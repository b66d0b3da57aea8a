"""Limits on the score, size and mutual overlap of an image's boxes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from proposal_jax.core.settings import apply_overrides, inference_field, validate_settings
from proposal_jax.errors import InputError
from proposal_jax.ops.boxes import (
    AnyArray,
    box_area,
    get_array_namespace,
    paired_box_intersection,
    paired_box_iou,
)

SIZE_FIELDS = "smallest_side", "largest_side", "widest_aspect"


@dataclasses.dataclass(frozen=True)
class BoxFilter:
    """Limits on the boxes to keep, in the image's own pixels. The defaults keep every box."""

    min_score: float = inference_field(
        -math.inf, "Drop boxes that score below this.", (-math.inf, math.inf)
    )
    max_score_gap: float = inference_field(
        math.inf, "Drop boxes that score more than this below the best kept box.", (0, math.inf)
    )
    max_iou: float = inference_field(
        1.0, "Drop boxes whose IoU with a better, kept box is above this.", (0, 1)
    )
    max_containment: float = inference_field(
        1.0,
        "Drop boxes whose intersection with a better, kept box is above this fraction of the "
        "smaller of the two.",
        (0, 1),
    )
    max_area_fraction: float = inference_field(
        1.0, "Drop boxes that cover more than this fraction of the image.", (0, 1)
    )
    smallest_side: float = inference_field(
        0.0, "Drop boxes whose short side is below this.", (0, math.inf)
    )
    largest_side: float = inference_field(
        math.inf, "Drop boxes whose long side is above this.", (1, math.inf)
    )
    widest_aspect: float = inference_field(
        math.inf, "Drop boxes whose ratio of long to short side is above this.", (1, math.inf)
    )

    def __post_init__(self) -> None:
        validate_settings(self)
        if self.smallest_side > self.largest_side:
            raise InputError(
                f"smallest_side is {self.smallest_side:g} and largest_side is "
                f"{self.largest_side:g}, so no box could pass"
            )

    @property
    def active_limits(self) -> dict[str, float]:
        """The fields that differ from their defaults."""
        values = vars(self).items()
        return {name: value for name, value in values if value != getattr(BoxFilter, name)}

    @property
    def size_limits(self) -> tuple[float, ...]:
        """The values of `SIZE_FIELDS`."""
        return tuple(getattr(self, name) for name in SIZE_FIELDS)

    def select_rows(
        self,
        boxes: Float[np.ndarray, "n 4"],
        scores: Float[np.ndarray, "n"],
        image_size: tuple[int, int] | None,
        max_count: int | None = None,
    ) -> Int[np.ndarray, "kept"]:
        """Returns the ascending indices of the best `max_count` boxes that pass."""
        is_kept = check_box_sizes(boxes[:, 2:] - boxes[:, :2], self.size_limits)
        is_kept &= scores >= self.min_score
        if self.max_area_fraction < 1:
            if image_size is None:
                raise InputError("max_area_fraction needs the proposals' image_size, which is None")
            is_kept &= box_area(boxes) <= self.max_area_fraction * math.prod(image_size)
        rows = np.flatnonzero(is_kept)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        rows = rows[scores[rows] >= scores[rows[:1]].max(initial=-np.inf) - self.max_score_gap]
        if self.max_iou < 1 or self.max_containment < 1:
            rows = rows[self._suppress_overlaps(boxes[rows], max_count)]
        return np.sort(rows[:max_count])

    def _suppress_overlaps(
        self, boxes: Float[np.ndarray, "n 4"], max_count: int | None
    ) -> list[int]:
        """Returns the greedily kept indices of `boxes`, which are in descending score order."""
        x0, y0, x1, y1 = np.ascontiguousarray(boxes.T)
        areas = box_area(boxes)
        is_pending = np.ones(len(boxes), bool)
        kept: list[int] = []
        for index in range(len(boxes)):
            if len(kept) == max_count:
                break
            if not is_pending[index]:
                continue
            kept.append(index)
            is_pending[index] = False
            box = boxes[index]
            rows = np.flatnonzero(
                is_pending & (x0 < box[2]) & (x1 > box[0]) & (y0 < box[3]) & (y1 > box[1])
            )
            smaller_areas = np.minimum(areas[rows], areas[index])
            is_pending[rows] = (paired_box_iou(box[None], boxes[rows]) <= self.max_iou) & (
                paired_box_intersection(box[None], boxes[rows])
                <= self.max_containment * smaller_areas
            )
        return kept


# Chosen on VOC2007 val, by experiments/distinct.py.
DISTINCT_FILTER = BoxFilter(max_score_gap=2.5, max_containment=0.5, max_area_fraction=0.7)


def make_box_filter(distinct: bool = False, **limits: float | None) -> BoxFilter:
    """Returns the filter with those `limits` that are not None, and otherwise any preset's."""
    overrides = {name: value for name, value in limits.items() if value is not None}
    return apply_overrides(DISTINCT_FILTER if distinct else BoxFilter(), overrides)


def check_box_sizes(sizes: Float[AnyArray, "n 2"], limits: Sequence[Any]) -> Bool[AnyArray, "n"]:
    """Returns which (width, height) sizes satisfy `BoxFilter.size_limits`, on a device too."""
    xp = get_array_namespace(sizes)
    short_side = xp.minimum(sizes[:, 0], sizes[:, 1])
    long_side = xp.maximum(sizes[:, 0], sizes[:, 1])
    min_side, max_side, max_aspect_ratio = limits
    with np.errstate(invalid="ignore"):  # no limit times a zero side is NaN, which passes
        is_too_wide = long_side > max_aspect_ratio * short_side
    return ~((short_side < min_side) | (long_side > max_side) | is_too_wide)
