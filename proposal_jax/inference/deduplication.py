"""Joins the proposals of an image's views, in time that is nearly linear in their number."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from proposal_jax.core.proposals import Proposals
from proposal_jax.ops.boxes import paired_box_iou

_DUPLICATE_IOU = 0.9
_CANDIDATE_FACTOR = 4  # times `max_count` boxes enter the suppression


def join_views(parts: Sequence[Proposals], max_count: int) -> Proposals:
    """Returns the best `max_count` boxes, after greedy NMS between boxes of different parts."""
    if len(parts) == 1:
        return parts[0]
    boxes = np.concatenate([part.boxes for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    order = np.argsort(-scores, kind="stable")[: _CANDIDATE_FACTOR * max_count]
    part_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])[order]
    pairs = np.concatenate([np.zeros((0, 2), int), *_find_duplicates(boxes[order], part_indices)])
    is_kept = np.ones(len(order), bool)
    for better, worse in pairs[np.argsort(pairs[:, 0])].tolist():
        is_kept[worse] &= not is_kept[better]
    return Proposals(boxes, scores, parts[0].image_size)[order[is_kept][:max_count]]


def _find_duplicates(
    boxes: Float[np.ndarray, "n 4"], part_indices: Int[np.ndarray, "n"]
) -> Iterator[Int[np.ndarray, "_ 2"]]:
    """Yields ascending index pairs. Duplicates have close corners, so a k-d tree finds them."""
    from scipy.spatial import KDTree  # slow to import, and only tiled images need it

    long_sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, initial=1e-3)
    ratio = 1 / _DUPLICATE_IOU  # bounds the ratio of two duplicates' sides
    for level in np.unique(np.floor(np.log(long_sides) / np.log(ratio**2))):
        low = ratio ** (2 * level)
        high = low * ratio**3
        indices = np.flatnonzero((long_sides >= 0.999 * low) & (long_sides <= high))
        tree = KDTree(boxes[indices])
        pairs = indices[tree.query_pairs((ratio - 1) * high, p=np.inf, output_type="ndarray")]
        pairs = pairs[part_indices[pairs[:, 0]] != part_indices[pairs[:, 1]]]
        yield pairs[paired_box_iou(boxes[pairs[:, 0]], boxes[pairs[:, 1]]) > _DUPLICATE_IOU]
