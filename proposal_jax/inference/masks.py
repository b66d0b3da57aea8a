"""The masks of boxes in an image's own pixels: as arrays, or as polygons."""

import functools
import math
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from proposal_jax.core.model import validate_model_working_size
from proposal_jax.core.proposals import BoxesLike, convert_to_boxes
from proposal_jax.data.images import ImageLike
from proposal_jax.forking import validate_process
from proposal_jax.inference import tiling
from proposal_jax.ops.platform import get_block_sizes
from proposal_jax.registry import load_mask_head
from proposal_jax.utils import parallel

if TYPE_CHECKING:
    from proposal_jax.methods.masks.model import MaskHead

_MAX_RESIDENT_BYTES = 2**28
_MIN_PEAK_LOGIT = 1  # every mask is raised to this, so that none is empty
_POLYGON_TOLERANCE = 0.15  # in cells of the logits

Polygon = Float[np.ndarray, "points 2"]
Window = tuple[slice, slice]


class BoxMasks(NamedTuple):
    """One image's masks, in memory that does not depend on the image's size.

    Attributes:
        boxes: clipped to the image.
        logits: on a grid over each box.
    """

    boxes: Float[np.ndarray, "n 4"]
    logits: list[Float[np.ndarray, "m m"]]
    image_size: tuple[int, int]

    def iterate_windows(self) -> Iterator[tuple[Window, Bool[np.ndarray, "_ _"]]]:
        """Yields the pixels that each box covers, and its mask on them."""
        for box, logits in zip(np.floor(self.boxes + 0.5).astype(int), self.logits, strict=True):
            x0, y0, x1, y1 = box.tolist()
            mask = np.zeros((y1 - y0, x1 - x0), bool)
            if mask.size:
                np.greater(cv2.resize(logits, mask.shape[::-1]), 0, out=mask)
            yield np.s_[y0:y1, x0:x1], mask

    def to_array(self) -> Bool[np.ndarray, "n h w"]:
        """Returns the full masks. Above `_MAX_RESIDENT_BYTES`, a temporary file backs them."""
        height, width = self.image_size
        shape = len(self.boxes), height, width
        if math.prod(shape) <= _MAX_RESIDENT_BYTES:
            masks = np.zeros(shape, bool)
            for plane, (window, mask) in zip(masks, self.iterate_windows(), strict=True):
                plane[window] = mask
            return masks
        with tempfile.TemporaryFile() as file:
            # Writing through the mapping would make every page resident.
            for index, ((rows, columns), mask) in enumerate(self.iterate_windows()):
                file.seek((index * height + rows.start) * width)
                file.write(np.pad(mask, ((0, 0), (columns.start, width - columns.stop))).data)
            file.truncate(math.prod(shape))
            return np.memmap(file, bool, "r+", shape=shape)

    def to_polygons(self) -> list[list[Polygon]]:
        """Returns the outer boundaries of each mask's components, as (x, y) points."""
        return [
            [box[:2] + outline * (box[2:] - box[:2]) for outline in _trace_outlines(logits)]
            for box, logits in zip(self.boxes, self.logits, strict=True)
        ]


def _trace_outlines(logits: Float[np.ndarray, "m m"]) -> list[Polygon]:
    """Returns the zero level of the interpolated `logits`, in fractions of their box."""
    import contourpy  # slow to import, and only exports need it

    side = len(logits)
    positions = np.clip(np.arange(side + 2) - 0.5, 0, side)
    generator = contourpy.contour_generator(
        positions, positions, np.pad(logits, 1, mode="edge"), fill_type="OuterOffset"
    )
    outlines = []
    for points, offsets in zip(*generator.filled(0, math.inf), strict=True):
        outline = np.float32(points)[: offsets[1] - 1]  # the other rings are holes
        simplified = cv2.approxPolyDP(outline, _POLYGON_TOLERANCE, closed=True)[:, 0]
        if len(simplified) >= 3:
            outlines.append(simplified / side)
    return outlines


@jax.jit
def _extract_features(head: "MaskHead", image: Array, size: Array) -> Any:
    return head.extract_features(head.params, image, size)


@jax.jit
def _compute_logits(head: "MaskHead", features: Any, size: Array, boxes: Array) -> Array:
    return head.compute_logits(head.params, features, size, boxes)


def segment_boxes(
    image: ImageLike,
    boxes: BoxesLike,
    head: "MaskHead",
    working_size: int | None = None,
    exif: bool = True,
) -> BoxMasks:
    """Segments each box in the finest view that owns it."""
    validate_process()
    validate_model_working_size(working_size)
    corners = convert_to_boxes(boxes)
    views = tiling.split_at_working_size(image, working_size, exif=exif)
    image_size = views[0].image_size
    corners = corners.clip(0, np.tile(np.float32(image_size[::-1]), 2))
    logits_by_row: dict[int, np.ndarray] = {}

    def segment_chunk(features: Any, size: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        logits = np.asarray(_compute_logits(head, features, size, chunk))
        return logits + np.maximum(_MIN_PEAK_LOGIT - logits.max(axis=(1, 2), keepdims=True), 0)

    for view, rows, chunks in tiling.chunk_boxes(views, corners, get_block_sizes().mask_head):
        padded_image, size = view.pad()
        segment = functools.partial(
            segment_chunk, _extract_features(head, padded_image, size), size
        )
        logits = np.concatenate(list(parallel.map_in_parallel(segment, chunks)))
        logits_by_row.update(zip(rows.tolist(), logits, strict=False))
    return BoxMasks(corners, [logits_by_row[row] for row in range(len(corners))], image_size)


def predict_masks(
    image: ImageLike,
    boxes: BoxesLike,
    head: "MaskHead | None" = None,
    *,
    working_size: int | None = None,
) -> Bool[np.ndarray, "n h w"]:
    """Segments the object in each box.

    Args:
        image: a path, a PIL image, or an RGB array.
        boxes: `[N, 4]`, as `(x0, y0, x1, y1)` in the image's pixels; or `Proposals`.
        head: from `load_mask_head`. Default: the shipped one.
        working_size: as for `load`. Above 500, small boxes are segmented in finer tiles.

    Returns:
        A bool `[N, H, W]` array, which is false outside each box. Above 256 MiB it is a
        `numpy.memmap` of a temporary file, which is deleted with the array.

    Raises:
        InputError: if the image, the boxes or `working_size` is invalid.
    """
    return segment_boxes(image, boxes, head or load_mask_head(), working_size).to_array()
