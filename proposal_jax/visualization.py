"""Draws proposals, masks, matches, superpixels and edge maps."""

import colorsys
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageDraw, ImageFont

from proposal_jax.core.proposals import Proposals, convert_to_boxes
from proposal_jax.data.images import ImageLike, read_image
from proposal_jax.errors import InputError
from proposal_jax.inference.masks import Window
from proposal_jax.ops.boxes import box_iou
from proposal_jax.utils.files import write_atomically

_SOFTWARE = "proposal_jax"
_HUE_STEP = 0.618  # the golden ratio's fractional part keeps any number of hues far apart
_MATCHED_COLOR = 0, 200, 90
_MISSED_COLOR = 255, 50, 50
_PROPOSAL_COLOR = 255, 255, 255
_BOUNDARY_COLOR = 255, 230, 0
_CAPTION_HEIGHT = 20
_CELL_MARGIN = 8


class _LabeledBox(NamedTuple):
    box: Sequence[float]
    color: tuple[int, ...]
    label: str


def is_drawing(path: Path) -> bool:
    """Returns whether `save_drawing` wrote the file."""
    with Image.open(path) as image:
        software = image.getexif().get(ExifTags.Base.Software)
        return software == _SOFTWARE or image.info.get("comment") == _SOFTWARE.encode()


def save_drawing(drawing: Image.Image, path: Path) -> None:
    """Writes `drawing` atomically, with a signature in the formats that have EXIF or a comment."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    with write_atomically(path) as staged_path:
        drawing.save(staged_path, exif=exif.tobytes(), comment=_SOFTWARE)


def draw(
    image: ImageLike,
    boxes: Proposals | ArrayLike,
    *,
    scores: bool = False,
    masks: Bool[np.ndarray, "n h w"] | None = None,
) -> Image.Image:
    """Draws boxes, numbered from 1, with the first on top.

    A label takes the first free spot along its box's top or bottom, and is omitted if none is left.

    Args:
        image: a path, a PIL image, or an array. It is not modified.
        boxes: `Proposals` or `[N, 4]` boxes.
        scores: whether to add each score to its label. `boxes` must then be `Proposals`.
        masks: one for each box, as from `predict_masks`.

    Returns:
        An RGB copy of `image` with the boxes.

    Raises:
        InputError: if `image` cannot be read, or `boxes` or `masks` has another shape.
    """
    corners = convert_to_boxes(boxes).tolist()
    labels = [str(number) for number in range(1, len(corners) + 1)]
    if scores:
        if not isinstance(boxes, Proposals):
            raise InputError(
                f"scores is true, but boxes is a {type(boxes).__name__}, not Proposals"
            )
        labels = [
            f"{label}: {score:.2f}" for label, score in zip(labels, boxes.scores, strict=True)
        ]
    pixels = read_image(image)
    if masks is not None:
        expected_shape = len(corners), *pixels.shape[:2]
        if np.shape(masks) != expected_shape:
            raise InputError(f"masks has shape {list(np.shape(masks))}, not {list(expected_shape)}")
        pixels = blend_masks(pixels, ((np.s_[:, :], np.asarray(mask, bool)) for mask in masks))
    colors = map(_get_color, range(len(corners)))
    return _draw_boxes(pixels, list(map(_LabeledBox, corners, colors, labels)))


def blend_masks(
    pixels: UInt8[np.ndarray, "h w 3"], masks: Iterable[tuple[Window, Bool[np.ndarray, "_ _"]]]
) -> UInt8[np.ndarray, "h w 3"]:
    """Returns a copy with each mask in its box's color. The first is on top."""
    blended = pixels.copy()
    is_free = np.ones(pixels.shape[:2], bool)
    for index, (window, mask) in enumerate(masks):
        selected = mask & is_free[window]
        blended[window][selected] = pixels[window][selected] // 2 + np.uint8(_get_color(index)) // 2
        is_free[window] &= ~selected
    return blended


def draw_contact_sheet(thumbnails: Mapping[str, Image.Image]) -> Image.Image:
    """Returns a grid of images, each under its caption."""
    column_count = math.ceil(math.sqrt(len(thumbnails)))
    row_count = math.ceil(len(thumbnails) / column_count)
    cell_width = max(image.width for image in thumbnails.values()) + _CELL_MARGIN
    cell_height = (
        max(image.height for image in thumbnails.values()) + _CAPTION_HEIGHT + _CELL_MARGIN
    )
    sheet = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "white")
    for index, (caption, image) in enumerate(thumbnails.items()):
        cell = Image.new("RGB", (cell_width - _CELL_MARGIN, cell_height), "white")
        ImageDraw.Draw(cell).text((0, 3), " ".join(caption.split()), "black", font_size=13)
        cell.paste(image, (0, _CAPTION_HEIGHT))
        row, column = divmod(index, column_count)
        sheet.paste(cell, (column * cell_width + _CELL_MARGIN // 2, row * cell_height))
    return sheet


def draw_matches(
    image: ImageLike, boxes: Proposals | ArrayLike, objects: Proposals | ArrayLike, iou: float = 0.5
) -> Image.Image:
    """Draws ground-truth objects with their best IoU: green if matched, red if missed.

    Args:
        image: a path, a PIL image, or an array. It is not modified.
        boxes: `Proposals` or `[N, 4]` boxes. A matched object's best box is drawn in white.
        objects: `[M, 4]` ground-truth boxes.
        iou: the min IoU of a match.

    Returns:
        An RGB copy of `image` with the boxes.

    Raises:
        InputError: if `image` cannot be read, or `boxes` or `objects` is not `[N, 4]`.
    """
    pixels = read_image(image)
    proposal_boxes = convert_to_boxes(boxes)
    object_boxes = convert_to_boxes(objects)
    iou_matrix = box_iou(object_boxes, proposal_boxes)
    entries = []
    for object_box, ious in zip(object_boxes.tolist(), iou_matrix, strict=True):
        best_iou = ious.max(initial=0)
        is_matched = len(proposal_boxes) > 0 and best_iou >= iou
        if is_matched:
            entries.append(_LabeledBox(proposal_boxes[ious.argmax()].tolist(), _PROPOSAL_COLOR, ""))
        color = _MATCHED_COLOR if is_matched else _MISSED_COLOR
        entries.append(_LabeledBox(object_box, color, f"{best_iou:.2f}"))
    return _draw_boxes(pixels, entries[::-1])


def draw_superpixels(image: ImageLike, labels: Int[np.ndarray, "h w"]) -> Image.Image:
    """Draws the boundaries between superpixels.

    Args:
        image: a path, a PIL image, or an array. It is not modified.
        labels: the superpixel label of every pixel.

    Returns:
        An RGB copy of `image` with the boundaries in yellow.

    Raises:
        InputError: if `image` cannot be read, or `labels` has another height or width.
    """
    pixels = np.array(read_image(image))
    labels = np.asarray(labels)
    _validate_shape("labels", labels, pixels)
    width = max(round(max(labels.shape) / 600), 1)
    pixels[:-width][labels[width:] != labels[:-width]] = _BOUNDARY_COLOR
    pixels[:, :-width][labels[:, width:] != labels[:, :-width]] = _BOUNDARY_COLOR
    return Image.fromarray(pixels)


def draw_maps(image: ImageLike, *maps: Float[np.ndarray, "h w"]) -> Image.Image:
    """Draws an image and its maps side by side.

    Args:
        image: a path, a PIL image, or an array. It is not modified.
        *maps: values from 0, drawn white, to 1, drawn black.

    Returns:
        An RGB image with one panel for `image`, and one per map.

    Raises:
        InputError: if `image` cannot be read, or a map has another height or width.
    """
    pixels = read_image(image)
    panels = [read_image(_render_map(strength)) for strength in maps]
    for index, panel in enumerate(panels):
        _validate_shape(f"maps[{index}]", panel[:, :, 0], pixels)
    return Image.fromarray(np.hstack([pixels, *panels]))


def _get_color(index: int) -> tuple[int, ...]:
    channels = colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.8, 1)
    return tuple(round(255 * channel) for channel in channels)


def _draw_boxes(pixels: np.ndarray, entries: Sequence[_LabeledBox]) -> Image.Image:
    """Draws the first of `entries` on top, and all labels above all outlines."""
    drawing = Image.fromarray(np.array(pixels))
    context = ImageDraw.Draw(drawing)
    line_width = max(round(max(drawing.size) / 300), 1)
    for (x0, y0, x1, y1), color, _ in reversed(entries):
        context.rectangle(
            (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), outline=color, width=line_width
        )
    font = ImageFont.load_default(6 + 4 * line_width)
    is_occupied = np.zeros(pixels.shape[:2], bool)
    for box, color, label in entries:
        left, top, right, bottom = map(round, context.textbbox((0, 0), label, font))
        size = right - left + 2 * line_width, bottom - top + 2 * line_width
        if label and (corner := _reserve_label(is_occupied, box, size)):
            x, y = corner
            context.rectangle((x, y, x + size[0] - 1, y + size[1] - 1), color)
            context.text((x + line_width - left, y + line_width - top), label, "black", font)
    return drawing


def _reserve_label(
    is_occupied: Bool[np.ndarray, "h w"], box: Sequence[float], size: tuple[int, int]
) -> tuple[int, int] | None:
    """Marks the first free (width, height) area in `box` as occupied, and returns its corner."""
    width, height = size
    max_x, max_y = (max(limit, 0) for limit in np.subtract(is_occupied.shape[::-1], size).tolist())
    x0, y0, x1, y1 = (
        np.clip(box, 0, np.tile(is_occupied.shape[::-1], 2)).round().astype(int).tolist()
    )
    columns = range(x0, max(x1 - width, x0) + 1, width)
    for y, x in itertools.product((y0, max(y1 - height, 0)), columns):
        x, y = min(x, max_x), min(y, max_y)
        area = is_occupied[y : y + height, x : x + width]
        if not area.any():
            area[:] = True
            return x, y
    return None


def _render_map(strength: Float[np.ndarray, "h w"]) -> UInt8[np.ndarray, "h w"]:
    return np.round(255 * (1 - np.clip(strength, 0, 1))).astype(np.uint8)


def _validate_shape(name: str, array: np.ndarray, pixels: np.ndarray) -> None:
    if array.shape != pixels.shape[:2]:
        raise InputError(
            f"{name} has shape {list(array.shape)}, but the image's height and width are "
            f"{list(pixels.shape[:2])}"
        )
