"""Reads the TIFF layouts that Pillow rejects or truncates: deep, signed, float and planar."""

from typing import IO, NamedTuple

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from proposal_jax.errors import InputError

_ORIENTATION_TAG = 274
_GRAY_PHOTOMETRICS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
_MAX_THUMBNAIL_SCALE = 0.6  # of the main page's longer side; pyramid levels halve, rounding up


class TiffPage(NamedTuple):
    """The header of one page."""

    page_index: int
    size: tuple[int, int]  # (height, width) as stored
    orientation: int
    needs_tifffile: bool  # False where Pillow gives the exact pixels


def read_page_header(file: IO[bytes], page_index: int | None) -> TiffPage:
    """Returns page `page_index`, or with None the only page that is not a thumbnail or a mask.

    Raises:
        InputError: for a stack of pages, or for bands that are neither gray nor RGB.
    """
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if page_index is None:
            page_index = _find_main_page([page.aspage() for page in tiff.pages])
        page = tiff.pages.get(page_index).aspage()
        is_unsigned = page.sampleformat == tifffile.SAMPLEFORMAT.UINT
        is_gray = page.photometric in _GRAY_PHOTOMETRICS
        is_plain = page.samplesperpixel <= (1 if is_gray else 4) and page.imagedepth == 1
        needs_tifffile = (is_gray or page.photometric == PHOTOMETRIC.RGB) and not (
            is_unsigned and is_plain and np.max(page.bitspersample) <= 8
        )
        if needs_tifffile:
            _select_bands(page)
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        return TiffPage(
            page_index, (page.imagelength, page.imagewidth), orientation, needs_tifffile
        )


def decode_page(file: IO[bytes], page_index: int) -> np.ndarray:
    """Returns `[H, W, 1, 3 or 4]` samples in their stored dtype, with black as the lowest value."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.get(page_index).aspage()
        # `shaped` is (planar bands, depth, height, width, interleaved bands).
        samples = np.moveaxis(page.asarray().reshape(page.shaped)[:, 0], 0, 2)
        pixels = samples.reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            gray = pixels[:, :, 0]
            gray[:] = (2**page.bitspersample - 1 if gray.dtype.kind == "u" else 0) - gray
        return pixels[:, :, _select_bands(page)]


def _find_main_page(pages: list[tifffile.TiffPage]) -> int:
    sides = [max(page.imagelength, page.imagewidth) for page in pages]
    min_side = _MAX_THUMBNAIL_SCALE * max(sides)
    indices = [
        index
        for index, page in enumerate(pages)
        if sides[index] > min_side and not page.is_mask and not page.is_reduced
    ]
    if len(indices) > 1:
        raise InputError(describe_frame_count(len(indices), "pages"))
    return int(np.argmax(sides)) if not indices else indices[0]


def describe_frame_count(count: int, unit: str) -> str:
    """Returns the message that refuses a file with several pages or frames."""
    return (
        f"has {count} {unit}, but an image must have one; save them as separate files, or pass "
        "a PIL image after image.seek(index)"
    )


def _select_bands(page: tifffile.TiffPage) -> slice | list[int]:
    """Returns the index of the gray or RGB bands, followed by any alpha band."""
    if page.imagedepth > 1:
        raise InputError(describe_frame_count(page.imagedepth, "pages"))
    band_count = page.samplesperpixel
    if band_count in (1, 3):
        return slice(None)
    if page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
        has_alpha = EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
        if band_count == 2 and has_alpha and page.extrasamples:
            return [0, 0, 0, 1]
        if band_count == 4 and page.photometric == PHOTOMETRIC.RGB:
            return slice(4 if has_alpha else 3)
    raise InputError(f"has {band_count} bands, but an image must have 1 (gray) or 3 (RGB)")
