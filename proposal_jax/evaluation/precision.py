"""Precision and class-agnostic average precision (AP), computed as in pycocotools."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from proposal_jax.core.proposals import Proposals, convert_to_boxes
from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import InputError
from proposal_jax.evaluation.matching import PROTOCOLS, UNMATCHED, match_greedy_by_score
from proposal_jax.evaluation.metrics import (
    THRESHOLDS,
    get_evaluated_mask,
    iterate_validated_pairs,
    validate_count,
    validate_protocols,
)
from proposal_jax.ops.boxes import box_area, box_iou, paired_box_intersection
from proposal_jax.utils.markdown import Row, format_markdown_table

MAX_COUNT = 1000  # of an image's proposals
_AP_THRESHOLDS = THRESHOLDS[:-1]
_RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclasses.dataclass(frozen=True, eq=False)
class PrecisionEvaluation:
    """The outcome of each proposal of a data set, in descending score order.

    Attributes:
        ranks: a proposal's index within its image.
        is_matched: whether it is a true positive, per IoU threshold from 0.5 to 0.95.
        is_counted: false if it only matches a difficult object or a crowd.
    """

    image_count: int
    object_count: int
    scores: Float[np.ndarray, "n"]
    ranks: Int[np.ndarray, "n"]
    is_matched: Bool[np.ndarray, "n thresholds"]
    is_counted: Bool[np.ndarray, "n thresholds"]

    def precision(self, count: int, iou: float = 0.5) -> float:
        """Returns the fraction of every image's first `count` proposals that match an object.

        Raises:
            InputError: if `count` is below 1, or `iou` is not one of 0.5, 0.55, ... 0.95.
        """
        outcomes = self._get_outcomes(count, iou)
        return float(outcomes.sum() / max(len(outcomes), 1))

    def average_precision(self, count: int = 100, iou: float | None = None) -> float:
        """Returns the AP of every image's first `count` proposals, at `iou` or over 0.5 to 0.95.

        Raises:
            InputError: as for `precision`.
        """
        ious = _AP_THRESHOLDS.tolist() if iou is None else [iou]
        return float(np.mean([self._integrate(self._get_outcomes(count, value)) for value in ious]))

    def tabulate_by_count(self, counts: Sequence[int]) -> list[Row]:
        """Returns one row of precision and AP per proposal count."""
        return [
            {
                "proposals": count,
                "P0.5": self.precision(count),
                "AP0.5": self.average_precision(count, 0.5),
                "AP": self.average_precision(count),
            }
            for count in counts
        ]

    def tabulate_by_score(self, min_scores: Iterable[float]) -> list[Row]:
        """Returns the metrics at IoU 0.5 of the proposals that reach each of `min_scores`."""
        outcomes = self._get_outcomes(MAX_COUNT, 0.5)
        scores = self.scores[self.is_counted[:, 0]]

        def build_row(min_score: float) -> Row:
            kept = outcomes[: np.count_nonzero(scores >= min_score)]
            match_count = np.count_nonzero(kept)
            return {
                "min_score": min_score,
                "boxes per image": np.count_nonzero(self.scores >= min_score) / self.image_count,
                "P0.5": match_count / max(len(kept), 1),
                "R0.5": match_count / self.object_count,
                "F1": 2 * match_count / (len(kept) + self.object_count),
                "AP0.5": self._integrate(kept),
            }

        return [build_row(min_score) for min_score in min_scores]

    def find_best_score(self) -> float | None:
        """Returns the `min_score` with the highest F1 at IoU 0.5, or None without proposals."""
        scores = self.scores[self.is_counted[:, 0]]
        last_rows = np.flatnonzero(
            scores != np.append(scores[1:], np.float32(np.nan))
        )  # of equal scores
        match_counts = self._get_outcomes(MAX_COUNT, 0.5).cumsum()[last_rows]
        halved_f1 = match_counts / (last_rows + 1 + self.object_count)
        return float(scores[last_rows[halved_f1.argmax()]]) if len(scores) else None

    def list_scores(self, boxes_per_image: Iterable[float]) -> list[float]:
        """Returns the distinct thresholds that keep these mean numbers of proposals, descending."""
        rows = np.ceil(np.multiply(list(boxes_per_image), self.image_count)).astype(int)
        rows = rows.clip(1, len(self.scores)) - 1
        return np.unique(self.scores[rows])[::-1].tolist() if len(self.scores) else []

    def __repr__(self) -> str:
        return format_markdown_table(self.tabulate_by_count((1, 10, 100, 1000)))

    _repr_markdown_ = __repr__

    def _get_outcomes(self, count: int, iou: float) -> Bool[np.ndarray, "_"]:
        columns = np.flatnonzero(np.isclose(_AP_THRESHOLDS, iou))
        if not columns.size:
            raise InputError(f"iou must be in {_AP_THRESHOLDS.tolist()}, not {iou}")
        is_included = (self.ranks < min(validate_count(count), MAX_COUNT)) & self.is_counted[
            :, columns[0]
        ]
        return self.is_matched[:, columns[0]][is_included]

    def _integrate(self, outcomes: Bool[np.ndarray, "_"]) -> float:
        """Returns the mean interpolated precision at 101 recalls. It peaks only at matches."""
        positions = np.flatnonzero(outcomes) + 1
        match_counts = np.arange(1, len(positions) + 1)
        envelope = np.maximum.accumulate((match_counts / positions)[::-1])[::-1]
        rows = np.searchsorted(match_counts / self.object_count, _RECALL_LEVELS)
        return float(np.append(envelope, 0)[rows].mean())


def evaluate_precision(
    dataset: Sequence[Annotation], proposals: Iterable[Proposals], protocol: str = "best_overlap"
) -> PrecisionEvaluation:
    """Matches each image's first 1,000 proposals with its objects, one to one in score order.

    Args:
        dataset: the ground truth of each image.
        proposals: the `Proposals` of each image of `dataset`.
        protocol: as for `evaluate`. It decides only the box width, and which objects are ignored.

    Returns:
        The outcomes, which give precision and AP.

    Raises:
        InputError: if the lengths differ, or if an annotation does not fit its image.
    """
    validate_protocols(dataset, [protocol])
    rows = []
    object_count = 0
    for annotation, entry in iterate_validated_pairs(dataset, proposals):
        if not isinstance(entry, Proposals):
            raise InputError(
                f"precision needs Proposals, which have scores, not {type(entry).__name__}"
            )
        entry = entry[np.argsort(-entry.scores, kind="stable")[:MAX_COUNT]]
        outcomes = _match_proposals(annotation, convert_to_boxes(entry, np.float64), protocol)
        rows.append((entry.scores, np.arange(len(entry), dtype=np.int16), *outcomes))
        object_count += int(get_evaluated_mask(annotation, protocol).sum())
    scores, *columns = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(-scores, kind="stable")
    sorted_columns = (np.asfortranarray(column[order]) for column in (scores, *columns))
    return PrecisionEvaluation(len(dataset), object_count, *sorted_columns)


def _match_proposals(
    annotation: Annotation, boxes: Float[np.ndarray, "n 4"], protocol: str
) -> tuple[Bool[np.ndarray, "n thresholds"], Bool[np.ndarray, "n thresholds"]]:
    """Returns `is_matched` and `is_counted` for one image."""
    rules = PROTOCOLS[protocol]
    is_evaluated = get_evaluated_mask(annotation, protocol)
    objects = annotation.boxes - rules.box_offset
    boxes = boxes - rules.box_offset
    iou = box_iou(objects, boxes)
    match_counts = match_greedy_by_score(iou[is_evaluated], _AP_THRESHOLDS)
    object_indices, columns = np.nonzero(match_counts < UNMATCHED)
    is_matched = np.zeros((len(boxes), len(_AP_THRESHOLDS)), bool)
    is_matched[match_counts[object_indices, columns] - 1, columns] = True
    ignored_overlaps = iou[~is_evaluated]
    if rules.ignores_crowds:
        intersections = paired_box_intersection(objects[~is_evaluated, None], boxes[None])
        ignored_overlaps = intersections / np.maximum(box_area(boxes), np.finfo(float).tiny)
    is_ignored = ignored_overlaps.max(axis=0, initial=0)[:, None] >= _AP_THRESHOLDS
    return is_matched, is_matched | ~is_ignored
