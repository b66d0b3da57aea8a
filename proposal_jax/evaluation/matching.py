"""Matches proposals with ground-truth objects under the published protocols.

A matcher takes the IoU matrix of one image, with proposals in descending score order. An object's
matched IoU never decreases as proposals are added, so it is a step function of the proposal count.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

IouMatrix = Float[np.ndarray, "objects proposals"]
Thresholds = Float[np.ndarray, "thresholds"]
MatchCounts = Int[np.ndarray, "objects thresholds"]

UNMATCHED = np.iinfo(np.int32).max


class IouSteps(NamedTuple):
    """Object `object_indices[i]` reaches `ious[i]` at `proposal_counts[i]` proposals."""

    object_indices: Int[np.ndarray, "steps"]
    proposal_counts: Int[np.ndarray, "steps"]
    ious: Float[np.ndarray, "steps"]


def _match_best_overlap(iou: IouMatrix) -> IouSteps:
    """Matches every object with its max-IoU proposal. Objects can share a proposal."""
    running_max = np.maximum.accumulate(np.pad(iou, ((0, 0), (1, 0))), axis=1)
    object_indices, proposal_indices = np.nonzero(running_max[:, 1:] > running_max[:, :-1])
    return IouSteps(object_indices, proposal_indices + 1, iou[object_indices, proposal_indices])


def _match_greedy_by_iou(iou: IouMatrix) -> IouSteps:
    """Matches one to one, greedily in descending IoU order.

    The result is the stable matching, so deferred acceptance updates it: a new proposal takes the
    max-IoU object among those whose match it improves, and the displaced proposal does the same.
    """
    matched_ious = np.zeros(len(iou), iou.dtype)
    matched_proposals = np.full(len(iou), -1)
    steps = []
    for start in (1 << exponent for exponent in range(iou.shape[1].bit_length())):
        chunk = iou[:, start - 1 : 2 * start - 1]
        can_improve = (chunk > matched_ious[:, None]).any(axis=0)
        for count in (start + np.flatnonzero(can_improve)).tolist():
            proposal_index = count - 1
            while proposal_index >= 0:
                column = iou[:, proposal_index]
                wins_tie = (column == matched_ious) & (proposal_index < matched_proposals)
                is_improved = (column > matched_ious) | wins_tie
                if not is_improved.any():
                    break
                object_index = np.where(is_improved, column, -1).argmax()
                displaced_index = matched_proposals[object_index]
                matched_ious[object_index] = column[object_index]
                matched_proposals[object_index] = proposal_index
                steps.append((object_index, count, column[object_index]))
                proposal_index = displaced_index
    object_indices, counts, ious = np.array(steps).reshape(-1, 3).T
    return IouSteps(object_indices.astype(int), counts.astype(int), ious.astype(iou.dtype))


def match_greedy_by_score(iou: IouMatrix, thresholds: Thresholds) -> MatchCounts:
    """At every threshold, assigns proposals in score order to their max-IoU unmatched object."""
    counts = np.full((len(thresholds), len(iou)), UNMATCHED)
    columns = np.arange(iou.shape[1])
    # [thresholds, objects]: the first unassigned proposal that can match an unmatched object.
    candidates = np.stack([_find_first_true(iou >= threshold) for threshold in thresholds])
    for _ in range(len(iou)):
        active_rows = np.flatnonzero(candidates.min(axis=1) < UNMATCHED)
        if not active_rows.size:
            break
        proposal_indices = candidates[active_rows].min(axis=1)
        is_competing = candidates[active_rows] == proposal_indices[:, None]
        matched_objects = np.where(is_competing, iou[:, proposal_indices].T, -1).argmax(axis=1)
        counts[active_rows, matched_objects] = proposal_indices + 1
        candidates[active_rows, matched_objects] = UNMATCHED
        is_competing[np.arange(active_rows.size), matched_objects] = False
        rows, unmatched_objects = np.nonzero(is_competing)
        is_above = iou[unmatched_objects] >= thresholds[active_rows[rows], None]
        is_later = columns > proposal_indices[rows, None]
        candidates[active_rows[rows], unmatched_objects] = _find_first_true(is_above & is_later)
    return counts.T


def _find_first_true(mask: Bool[np.ndarray, "rows columns"]) -> Int[np.ndarray, "rows"]:
    """Returns the first true column of every row, or `UNMATCHED`."""
    if not mask.size:
        return np.full(len(mask), UNMATCHED)
    return np.where(mask.any(axis=1), mask.argmax(axis=1), UNMATCHED)


class Protocol(NamedTuple):
    """The rules of one published evaluation."""

    match: Callable[[IouMatrix], IouSteps]
    matches_by_score: bool = False  # recall then comes from a separate matching per threshold
    includes_difficult: bool = False
    size_offset: int = 0  # pixels subtracted from every width and height
    integrates_recall: bool = False  # AR is an integral over IoU, not a mean over ten thresholds
    ignores_crowds: bool = False  # precision ignores a proposal that is mostly inside a crowd

    @property
    def box_offset(self) -> Float[np.ndarray, "4"]:
        """What to subtract from a box before computing its IoU."""
        return np.array([0, 0, self.size_offset, self.size_offset], np.float64)

    def match_objects(self, iou: IouMatrix, thresholds: Thresholds) -> tuple[MatchCounts, IouSteps]:
        """Returns the proposal count at which each object is first matched, and its IoU steps."""
        steps = self.match(iou)
        if self.matches_by_score:
            return match_greedy_by_score(iou, thresholds), steps
        counts = np.full((len(iou), len(thresholds)), UNMATCHED)
        is_above = steps.ious[:, None] >= thresholds
        step_counts = np.where(is_above, steps.proposal_counts[:, None], UNMATCHED)
        np.minimum.at(counts, steps.object_indices, step_counts)
        return counts, steps


# On VOC's inclusive corners, "+1" gives the true extent, which is what our boxes hold. Dollár's
# toolbox subtracts the corners with no +1, so its boxes are one pixel smaller.
PROTOCOLS = {
    "best_overlap": Protocol(_match_best_overlap),
    "dollar": Protocol(_match_best_overlap, matches_by_score=True, size_offset=1),
    "hosang": Protocol(_match_greedy_by_iou, includes_difficult=True, integrates_recall=True),
    "coco": Protocol(_match_best_overlap, matches_by_score=True, ignores_crowds=True),
}
VOC_PROTOCOLS = "best_overlap", "dollar", "hosang"
