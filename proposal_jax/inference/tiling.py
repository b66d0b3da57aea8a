"""Splits an image into the views that a model runs on: the whole of it, and any tiles."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from proposal_jax.core.model import WORKING_SIZE, Model
from proposal_jax.data.images import DecodedImage, ImageError, ImageLike, open_reduced_image
from proposal_jax.data.pixels import compute_resized_shape
from proposal_jax.errors import InputError
from proposal_jax.inference import preprocessing
from proposal_jax.inference.preprocessing import pad_batch
from proposal_jax.ops.boxes import AnyArray, get_array_namespace

TILE_SIDE = WORKING_SIZE
MAX_WORKING_LENGTH = 100_000  # of a long image at the default working size
# The longest box that a tile gives. Tiles overlap by more, so one of them holds each box whole.
_GRID_BOX_SIDE = 125
_STRIP_BOX_SIDE = 250  # where the tiles form a single row or column
_INTERIOR_EDGE_MARGIN = 3  # between a tile's boxes and its interior edges
_MAX_UNTILED_ASPECT_RATIO = 2
_LONG_IMAGE_SHORT_SIDE = 375
_MIN_TILING_GAIN = 1.25  # in resolution, over the whole view


class Ownership(NamedTuple):
    """Which boxes a view is responsible for, in its own pixels. The default is all of them."""

    center_region: Any = (-math.inf, -math.inf, math.inf, math.inf)  # (x0, y0, x1, y1)
    max_extent: Any = (math.inf, math.inf)  # (width, height)

    def contains(self, boxes: Float[AnyArray, "n 4"]) -> Bool[AnyArray, "n"]:
        """Returns which boxes are small enough, and have their center in the region."""
        xp = get_array_namespace(boxes)
        region = xp.asarray(self.center_region)[None]
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        is_small = boxes[:, 2:] - boxes[:, :2] <= xp.asarray(self.max_extent)[None]
        return (is_small & (centers >= region[:, :2]) & (centers < region[:, 2:])).all(axis=1)


class View(NamedTuple):
    """A resized image or a tile of it, with its position in the original."""

    pixels: UInt8[np.ndarray, "h w 3"]
    labels: Int[np.ndarray, "... h w"] | None
    image_size: tuple[int, int]  # (height, width) of the original image
    scale: Float[np.ndarray, "4"]  # from a box here to the image's pixels
    corner: tuple[int, int] = (0, 0)  # x and y, before scaling
    ownership: Ownership = Ownership()

    def pad(self, shape: int | tuple[int, int] = TILE_SIDE) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pixels padded to `shape`, and their true (height, width)."""
        images, sizes = pad_batch([self.pixels], shape, 1)
        return images[0], sizes[0]

    def to_image(self, boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
        """Maps boxes from this view's pixels to the image's."""
        return map_boxes_to_images([self], boxes, [len(boxes)])

    def from_image(self, boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
        """Maps boxes from the image's pixels to this view's."""
        return boxes / self.scale - np.tile(self.corner, 2)


def map_boxes_to_images(
    views: Sequence[View], boxes: Float[np.ndarray, "n 4"], counts: Sequence[int] | np.ndarray
) -> Float[np.ndarray, "n 4"]:
    """Maps boxes to their images' pixels. The first `counts[0]` are in `views[0]`, and so on."""
    offsets = np.repeat([view.corner * 2 for view in views], counts, axis=0)
    scales = np.repeat([view.scale for view in views], counts, axis=0)
    return ((boxes + offsets) * scales).astype(np.float32)


def get_padded_side(model: Model) -> int:
    """Returns the side of the square that this model's views are padded to."""
    return min(model.working_size or TILE_SIDE, TILE_SIDE)


def compute_working_length(shape: Sequence[int], working_size: int | None = None) -> int:
    """Returns the long side at which an image of this shape is processed.

    That is `working_size` if it is given. Otherwise an image is never enlarged, and is reduced to
    `TILE_SIDE` unless its short side would then be too short to use.

    Raises:
        InputError: if the result would exceed `MAX_WORKING_LENGTH`.
    """
    if working_size is not None:
        return working_size
    short_side, long_side = sorted(shape[:2])
    length = min(long_side, round(_LONG_IMAGE_SHORT_SIDE * long_side / short_side))
    if long_side <= _MAX_UNTILED_ASPECT_RATIO * short_side or length < _MIN_TILING_GAIN * TILE_SIDE:
        return min(long_side, TILE_SIDE)
    if length > MAX_WORKING_LENGTH:
        raise InputError(
            f"an image of {shape[1]}x{shape[0]} would be tiled at a length of {length:,} pixels, "
            f"and the limit is {MAX_WORKING_LENGTH:,}; crop it, or set working_size"
        )
    return length


def read_views(
    model: Model, image: ImageLike, labels: np.ndarray | None = None, exif: bool = True
) -> list[View]:
    """Returns an image's views, ready for `Runner`."""
    return [add_superpixels(model, view) for view in split_image(model, image, labels, exif)]


def split_image(
    model: Model, image: ImageLike, labels: np.ndarray | None = None, exif: bool = True
) -> list[View]:
    """Returns `split_at_working_size` at that of `model`."""
    return split_at_working_size(image, model.working_size, labels, exif)


def split_at_working_size(
    image: ImageLike, working_size: int | None, labels: np.ndarray | None = None, exif: bool = True
) -> list[View]:
    """Returns `split_into_views` of a path, a PIL image or an array."""
    with open_at_working_length(image, working_size, exif) as (pixels, image_size):
        try:
            return split_into_views(pixels, working_size, labels, image_size)
        except InputError as error:
            if not isinstance(image, str | os.PathLike):
                raise
            raise ImageError(image, str(error)) from error


def read_whole_view(image: ImageLike) -> View:
    """Returns the image, reduced if necessary to at most `TILE_SIDE`."""
    with open_reduced_image(image, lambda size: TILE_SIDE) as decoded:
        return resize_view(decoded, min(max(decoded.size), TILE_SIDE))


def read_working_view(image: ImageLike, working_size: int | None = None) -> View:
    """Returns the whole image at its working length, which may exceed `TILE_SIDE`."""
    with open_at_working_length(image, working_size) as decoded:
        return resize_view(decoded, compute_working_length(decoded.size, working_size))


def open_at_working_length(
    image: ImageLike, working_size: int | None, exif: bool = True
) -> AbstractContextManager[DecodedImage]:
    """Returns `open_reduced_image` at the image's `compute_working_length`."""
    return open_reduced_image(image, lambda size: compute_working_length(size, working_size), exif)


def split_into_views(
    pixels: UInt8[np.ndarray, "h w 3"],
    working_size: int | None = None,
    labels: np.ndarray | None = None,
    image_size: tuple[int, int] | None = None,
) -> list[View]:
    """Returns the whole image, then tiles at the working length, half of that, and so on.

    `image_size` is the full (height, width), which `labels` have, if `pixels` are reduced.
    """
    image = DecodedImage(pixels, image_size or (pixels.shape[0], pixels.shape[1]))
    length = compute_working_length(image.size, working_size)
    views = [resize_view(image, min(length, TILE_SIDE), labels)]
    while length > TILE_SIDE:
        views.extend(split_into_tiles(resize_view(image, length, labels)))
        length //= 2
    return views


def resize_view(image: DecodedImage, length: int, labels: np.ndarray | None = None) -> View:
    """Returns the whole image with a long side of `length`. It shares no memory with `image`."""
    height, width = shape = compute_resized_shape(image.size, length)
    resized = preprocessing.resize_pixels(image.pixels, shape)
    if resized is image.pixels:
        resized = resized.copy()
    if labels is not None:
        labels = preprocessing.resize_labels(np.asarray(labels), image.size, shape)
    scale = np.array([image.size[1] / width, image.size[0] / height] * 2)
    return View(resized, labels, image.size, scale)


def split_into_tiles(whole: View) -> list[View]:
    """Returns overlapping tiles of at most `TILE_SIDE`. Their center regions partition it."""
    height, width = whole.pixels.shape[:2]
    box_side = _GRID_BOX_SIDE if min(height, width) > TILE_SIDE else _STRIP_BOX_SIDE

    def split_axis(length: int) -> Iterator[tuple[int, float, float]]:
        """Yields each tile's start, and its center interval relative to that."""
        excess = max(length - TILE_SIDE, 0)
        step_count = math.ceil(excess / (TILE_SIDE - box_side - 2 * _INTERIOR_EDGE_MARGIN))
        starts = np.linspace(0, excess, step_count + 1).round().astype(int)
        bounds = [-math.inf, *((starts[:-1] + starts[1:] + TILE_SIDE) / 2).tolist(), math.inf]
        for index, start in enumerate(starts.tolist()):
            yield start, bounds[index] - start, bounds[index + 1] - start

    max_extent = tuple(box_side if length > TILE_SIDE else math.inf for length in (width, height))
    tiles = []
    for (y, y0, y1), (x, x0, x1) in itertools.product(split_axis(height), split_axis(width)):
        window = np.s_[y : y + TILE_SIDE, x : x + TILE_SIDE]
        tiles.append(
            whole._replace(
                pixels=whole.pixels[window],
                labels=None if whole.labels is None else whole.labels[window],
                corner=(x, y),
                ownership=Ownership((x0, y0, x1, y1), max_extent),
            )
        )
    return tiles


def assign_boxes(views: Sequence[View], boxes: Float[np.ndarray, "n 4"]) -> Int[np.ndarray, "n"]:
    """Returns the index of the view with the highest resolution among those that own each box."""
    indices = np.zeros(len(boxes), int)
    for index in range(len(views) - 1, 0, -1):
        indices[views[index].ownership.contains(views[index].from_image(boxes))] = index
    return indices


def chunk_boxes(
    views: Sequence[View], boxes: Float[np.ndarray, "n 4"], chunk_size: int
) -> Iterator[tuple[View, Int[np.ndarray, "_"], Float[np.ndarray, "_ chunk 4"]]]:
    """Yields each view that is assigned boxes, their rows, and those boxes in the view's pixels.

    The boxes are padded to whole chunks, so that every count shares one compiled program.
    """
    view_indices = assign_boxes(views, boxes)
    for index in np.unique(view_indices).tolist():
        view = views[index]
        rows = np.flatnonzero(view_indices == index)
        limits = np.tile(view.pixels.shape[1::-1], 2)
        local_boxes = np.clip(view.from_image(boxes[rows]), 0, limits).astype(np.float32)
        padded = np.pad(local_boxes, ((0, -len(rows) % chunk_size), (0, 0)), mode="edge")
        yield view, rows, padded.reshape(-1, chunk_size, 4)


def list_training_views(
    image: DecodedImage, boxes: Float[np.ndarray, "n 4"], working_size: int | None = None
) -> list[tuple[View, Bool[np.ndarray, "n"]]]:
    """Returns the views that objects are assigned to, each with a mask of the objects in it."""
    views = split_into_views(image.pixels, working_size, image_size=image.size)

    def find_enclosed(view: View) -> np.ndarray:
        margin = 0.5 if view.ownership != Ownership() else math.inf
        limits = np.tile(view.pixels.shape[1::-1], 2) + margin
        corners = view.from_image(boxes)
        return ((corners >= -margin) & (corners <= limits)).all(axis=1)

    indices = np.unique(assign_boxes(views, boxes)).tolist() or [0]
    return [(views[index], find_enclosed(views[index])) for index in indices]


def add_superpixels(model: Model, view: View) -> View:
    """Returns the view with its labels renumbered from 0, or with those of `model.segmenter`."""
    if view.labels is not None:
        indices = np.unique(view.labels, return_inverse=True)[1]
        return view._replace(labels=indices.reshape(view.labels.shape))
    return view._replace(labels=model.segmenter(view.pixels)) if model.segmenter else view
