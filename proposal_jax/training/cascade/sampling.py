"""Samples the training windows of both stages."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.ops.boxes import box_iou, paired_box_iou

_OVERSAMPLING_FACTOR = 3  # windows sampled per negative, before rejection
_NEGATIVES_PER_POSITIVE = 10  # for each object, with `balance_objects`


class WindowSamples(NamedTuple):
    """Windows sampled from one image."""

    size_index: Int[np.ndarray, "n"]
    position: Int[np.ndarray, "n 2"]


def _count_positions(layout: Layout, size: np.ndarray) -> Int[np.ndarray, "sizes 2"]:
    return layout.count_positions(size)[[0, 1], layout.sizes]


def sample_positives(
    layout: Layout, size: np.ndarray, objects: Float[np.ndarray, "m 4"]
) -> WindowSamples:
    """Returns the window of each size centered on each object, if it reaches `positive_iou`."""
    position_counts = _count_positions(layout, size)
    filter_size = layout.settings.filter_size
    valid_sizes = np.flatnonzero(position_counts.all(axis=1))
    targets = np.repeat(objects, len(valid_sizes), axis=0)
    size_index = np.tile(valid_sizes, len(objects))
    center = (targets[:, [1, 0]] + targets[:, [3, 2]]) / (2 * size)
    max_position = position_counts[size_index] - 1
    position = np.round(center * (max_position + filter_size) - filter_size / 2)
    position = np.clip(position, 0, max_position).astype(np.int32)
    iou = paired_box_iou(layout.compute_boxes(size, size_index, position), targets)
    is_positive = iou >= layout.settings.positive_iou
    return WindowSamples(size_index[is_positive], position[is_positive])


def sample_negatives(
    layout: Layout,
    size: np.ndarray,
    objects: Float[np.ndarray, "m 4"],
    count: int,
    rng: np.random.Generator,
) -> WindowSamples:
    """Returns random windows that match no object.

    There are at most `count` per size, or `count` in total with `shared_negatives`.
    """
    position_counts = _count_positions(layout, size)
    valid_sizes = np.flatnonzero(position_counts.all(axis=1))
    sample_count = _OVERSAMPLING_FACTOR * count
    if layout.settings.shared_negatives:
        # Small windows are the hard negatives, but proportional sampling would give little else.
        weights = np.sqrt(position_counts[valid_sizes].prod(axis=1))
        size_index = rng.choice(valid_sizes, (1, sample_count), p=weights / weights.sum())
    else:
        size_index = np.repeat(valid_sizes[:, None], sample_count, axis=1)
    position = rng.integers(position_counts[size_index], dtype=np.int32)
    boxes = layout.compute_boxes(size, size_index.ravel(), position.reshape(-1, 2))
    is_negative = box_iou(boxes, objects).max(axis=1, initial=0) < layout.settings.positive_iou
    is_selected = is_negative.reshape(size_index.shape)
    is_selected &= np.cumsum(is_selected, axis=1) <= count
    return WindowSamples(size_index[is_selected], position[is_selected])


def extract_patches(layout: Layout, mosaic: np.ndarray, windows: WindowSamples) -> np.ndarray:
    """Returns `[n, channels * kernel_size**2]`: the filter's input at each window."""
    patch_shape = len(mosaic), layout.kernel_size, layout.kernel_size
    patches = np.lib.stride_tricks.sliding_window_view(mosaic, patch_shape)[0]
    top, left = (layout.origins[windows.size_index] + windows.position).T
    return patches[top, left].reshape(len(top), patches[0, 0].size)


def assign_labels(
    boxes: Float[np.ndarray, "n 4"],
    targets: Float[np.ndarray, "t 4"],
    objects: Float[np.ndarray, "m 4"],
    max_negatives: int,
    settings: CascadeSettings,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, "positives"], Int[np.ndarray, "negatives"]]:
    """Returns the indices of stage II's positives and negatives among stage I's `boxes`.

    `targets` are the `objects` that are not difficult. Dozens of windows match a large object and
    one or two match a small one, so plain labels fill the top ranks with the same few objects. With
    `balance_objects`, each target instead samples a fixed number of positives from its matching
    windows, weighted toward high IoU.
    """
    threshold = settings.positive_iou
    iou = box_iou(targets, boxes)
    is_match = iou >= threshold
    sampled = rng.choice(len(boxes), min(max_negatives, len(boxes)), replace=False)
    if not settings.balance_objects:
        is_negative = box_iou(objects, boxes[sampled]).max(axis=0, initial=0) < threshold
        return np.flatnonzero(is_match.any(axis=0)), sampled[is_negative]
    # Every sampled box is a negative here, so a window's score reflects its sampling weight.
    weights = (is_match * (iou - 0.8 * threshold) ** 2)[is_match.any(axis=1)]
    positive_count = -(-len(sampled) // _NEGATIVES_PER_POSITIVE)
    positives = [rng.choice(len(boxes), positive_count, p=row / row.sum()) for row in weights]
    return np.array(positives, int).ravel(), sampled


class Reservoir:
    """A uniform sample of at most `capacity` rows per group, from a stream of any length."""

    def __init__(self, group_count: int, capacity: int, width: int, dtype: type = np.uint8) -> None:
        self._rows: np.ndarray = np.zeros((group_count, capacity, width), dtype)
        self._image_indices = np.zeros((group_count, capacity), np.int32)
        self.seen_counts = np.zeros(group_count, np.int64)

    def add_rows(
        self, groups: np.ndarray, rows: np.ndarray, image_index: int, rng: np.random.Generator
    ) -> None:
        """Samples from one image's `rows`, where row i belongs to `groups[i]`."""
        order = np.argsort(groups, kind="stable")
        groups = groups[order]
        capacity = self._rows.shape[1]
        index_in_group = np.arange(len(groups)) - np.searchsorted(groups, groups)
        stream_index = self.seen_counts[groups] + index_in_group
        slot = np.where(stream_index < capacity, stream_index, rng.integers(stream_index + 1))
        is_stored = slot < capacity
        self._rows[groups[is_stored], slot[is_stored]] = rows[order[is_stored]]
        self._image_indices[groups[is_stored], slot[is_stored]] = image_index
        self.seen_counts += np.bincount(groups, minlength=len(self.seen_counts))

    def get_rows(self, group: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns a group's `[n, width]` rows, and their image indices."""
        count = self.seen_counts[group]
        return self._rows[group, :count], self._image_indices[group, :count]
