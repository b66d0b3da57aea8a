"""Decodes a path, a PIL image or an array to the 8-bit RGB that every method takes."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from proposal_jax.data import jpeg
from proposal_jax.data.pixels import compute_resized_shape, convert_to_rgb8, split_rows
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import PathLike, open_regular_file
from proposal_jax.utils.memory import MemoryBudget

ImageLike = PathLike | Image.Image | ArrayLike
"""A path, a PIL image, or a gray, RGB or RGBA array of integers or floats."""

LengthFunction = Callable[[tuple[int, int]], int]
"""Returns the long side at which an image of this (height, width) is needed."""

MAX_PIXELS = 500_000_000

# Pillow would run EPS as a program, and it identifies the others without decoding them.
_EXCLUDED_FORMATS = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_ANIMATED_FORMATS = {"AVIF", "GIF", "PNG", "WEBP"}  # other formats' frames are previews or layers
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
# For each EXIF orientation: the step along rows and along columns, and whether to then transpose.
_ORIENTATIONS = {
    2: (1, -1, False),
    3: (-1, -1, False),
    4: (-1, 1, False),
    5: (1, 1, True),
    6: (-1, 1, True),
    7: (-1, -1, True),
    8: (1, -1, True),
}
_PEAK_BYTES_PER_PIXEL = 12
_LARGE_IMAGE_PIXELS = 2**25
_LARGE_BLOCK_BYTES = 2**26
_DEFAULT_BLOCK_BYTES = Image.core.get_block_size()
_decoding_budget = MemoryBudget(2**31)
_limit_lock = threading.Lock()
_saved_pixel_limits: list[int | None] = []  # one per read in progress; the user's first


class ImageError(InputError):
    """An image file that cannot be used. `cause` is the message without the path."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class _Header(NamedTuple):
    """An image that is identified but not decoded."""

    size: tuple[int, int]  # (height, width) of what `decode` returns
    orientation: int  # still to be applied to that
    decode: Callable[[], np.ndarray]
    decode_reduced: Callable[[tuple[int, int]], np.ndarray] | None = None  # takes a `size`

    @property
    def displayed_size(self) -> tuple[int, int]:
        """The (height, width) after the orientation is applied."""
        is_transposed = self.orientation in _ORIENTATIONS and _ORIENTATIONS[self.orientation][2]
        return self.size[::-1] if is_transposed else self.size


class DecodedImage(NamedTuple):
    """Pixels that span exactly the whole image, perhaps at a lower resolution than its `size`."""

    pixels: UInt8[np.ndarray, "h w 3"]
    size: tuple[int, int]  # (height, width) at full resolution


def read_image(image: ImageLike, exif: bool = True) -> UInt8[np.ndarray, "h w 3"]:
    """Reads an image as it is displayed.

    Args:
        image: a path, a PIL image, or an array.
        exif: whether to apply the EXIF orientation. A TIFF's is always applied.

    Returns:
        `[H, W, 3]` uint8 RGB pixels.

    Raises:
        InputError: if the image is missing, damaged, too large, or has several pages.
    """
    with open_reduced_image(image, max, exif) as decoded:
        return np.ascontiguousarray(decoded.pixels)


@contextlib.contextmanager
def open_reduced_image(
    image: ImageLike, get_length: LengthFunction, exif: bool = True
) -> Iterator[DecodedImage]:
    """Yields an image as it is displayed, and holds its memory reservation until exit.

    Worker threads resize inside this context, which bounds the memory of full-size images. A much
    longer JPEG file is decoded directly to the required length. Any other image has its full
    resolution, including a PIL image, which belongs to the caller.
    """
    if isinstance(image, str | os.PathLike):
        with contextlib.ExitStack() as reservation:
            with _open_header(image, exif) as header:
                # A progressive JPEG holds all of its coefficients at any scale.
                byte_count = _PEAK_BYTES_PER_PIXEL * header.size[0] * header.size[1]
                reservation.enter_context(_decoding_budget.reserve(byte_count))
                pixels = _decode_image(_reduce_header(header, get_length))
                size = header.displayed_size
            del header
            yield DecodedImage(pixels, size)
        return
    if isinstance(image, Image.Image):
        pixels = _decode_image(_read_pil_header(image, exif))
    else:
        pixels = convert_to_rgb8(np.asarray(image))
    yield DecodedImage(pixels, (pixels.shape[0], pixels.shape[1]))


def read_image_size(path: PathLike, exif: bool = True) -> tuple[int, int]:
    """Returns the (height, width) that `read_image` gives, from the file's header."""
    with _open_header(path, exif) as header:
        return header.displayed_size


@functools.cache
def get_image_suffixes() -> frozenset[str]:
    """Returns the lowercase file extensions of every format that `read_image` decodes."""
    formats = {*_get_formats(), "MPO"}  # Pillow opens MPO through its JPEG plugin
    extensions = Image.registered_extensions()
    return frozenset(suffix for suffix, format in extensions.items() if format in formats)


@functools.cache
def _get_formats() -> list[str]:
    Image.preinit()
    Image.init()
    return [name for name in Image.ID if name not in _EXCLUDED_FORMATS]


@contextlib.contextmanager
def _raise_pillow_pixel_limit() -> Iterator[None]:
    """Raises Pillow's global limit, which is below 200 megapixels, to `MAX_PIXELS` until exit."""
    with _limit_lock:
        _saved_pixel_limits.append(limit := Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = limit and max(limit, MAX_PIXELS)
    try:
        yield
    finally:
        with _limit_lock:
            Image.MAX_IMAGE_PIXELS = _saved_pixel_limits.pop()


@contextlib.contextmanager
def _open_header(path: PathLike, exif: bool) -> Iterator[_Header]:
    """Raises `ImageError` for any failure, including one of `decode` inside the context."""
    try:
        with _raise_pillow_pixel_limit(), open_regular_file(path) as file:
            header = _read_file_header(file, exif)
            if header.size[0] * header.size[1] > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield header
    except InputError as error:
        raise ImageError(path, str(error)) from error
    except UnidentifiedImageError as error:
        raise ImageError(path, "not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise ImageError(path, f"has more than {MAX_PIXELS:,} pixels, the limit") from error
    except Exception as error:  # decoders raise many types for a corrupt file
        raise ImageError(path, f"cannot read the image: {format_error(error)}") from error


def _read_file_header(file: IO[bytes], exif: bool) -> _Header:
    signature = file.read(4)
    if not signature:
        raise InputError("the file is empty")
    if signature in _TIFF_SIGNATURES:
        return _read_tiff_header(file, None)
    image = Image.open(file, formats=_get_formats())
    if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
        from proposal_jax.data.tiff import describe_frame_count

        raise InputError(describe_frame_count(getattr(image, "n_frames", 0), "frames"))
    header = _read_pil_header(image, exif)
    if image.format in jpeg.FORMATS:
        return header._replace(decode_reduced=functools.partial(jpeg.decode_reduced, image))
    return header


def _read_tiff_header(file: IO[bytes], page_index: int | None) -> _Header:
    from proposal_jax.data import tiff  # keeps tifffile out of the start-up time

    page = tiff.read_page_header(file, page_index)
    if page.needs_tifffile:
        decode = functools.partial(tiff.decode_page, file, page.page_index)
        return _Header(page.size, page.orientation, decode)
    image = Image.open(file, formats=["TIFF"])
    image.seek(page.page_index)
    # Pillow applies a TIFF's orientation itself.
    return _Header(image.size[::-1], 1, functools.partial(_decode_with_pillow, image))


def _read_pil_header(image: Image.Image, exif: bool) -> _Header:
    # Until its pixels are loaded, a PIL image can still be decoded from its file at full depth.
    file = getattr(image, "fp", None) if getattr(image, "tile", None) else None
    if file and image.format == "TIFF":
        return _read_tiff_header(file, image.tell())
    if file and _is_truncated_by_pillow(image):
        decode = functools.partial(_decode_with_opencv, file)
    else:
        decode = functools.partial(_decode_with_pillow, image)
    return _Header(image.size[::-1], _read_orientation(image, file) if exif else 1, decode)


def _is_truncated_by_pillow(image: Any) -> bool:
    """Returns whether Pillow would keep only the high 8 bits, which makes 10-bit data black."""
    if image.mode not in ("RGB", "RGBA") or image.tell():
        return False
    arguments = image.tile[0][3]
    return (
        (image.format == "PNG" and ";16" in arguments)
        or (image.format == "PPM" and isinstance(arguments, tuple) and arguments[-1] > 255)
        or image.format == "JPEG2000"
    )


def _read_orientation(image: Image.Image, file: IO[bytes] | None) -> int:
    """Returns the EXIF orientation, or 1 for a malformed EXIF block, as image viewers do."""
    try:
        if file and image.format == "PNG":
            image.info = _read_png_metadata(file) | image.info
        # The PNG plugin's `getexif` would decode the pixels, to reach the chunks after them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many types
        return 1


def _read_png_metadata(file: IO[bytes]) -> dict[Any, Any]:
    file.seek(8)
    stream = PngImagePlugin.PngStream(file)
    while (chunk := stream.read())[0] != b"IEND":
        chunk_type, position, length = chunk
        if chunk_type in (b"eXIf", b"iTXt", b"tEXt", b"zTXt"):
            stream.call(*chunk)
        file.seek(position + length + 4)
    return stream.im_info


def _reduce_header(header: _Header, get_length: LengthFunction) -> _Header:
    """Returns a header that decodes to the required long side, if that saves time."""
    if header.decode_reduced is None:
        return header
    length = get_length(header.displayed_size)
    if max(header.size) < jpeg.MIN_REDUCTION * length:
        return header
    size = compute_resized_shape(header.size, length)
    return _Header(size, header.orientation, functools.partial(header.decode_reduced, size))


def _decode_image(header: _Header) -> UInt8[np.ndarray, "h w 3"]:
    row_step, column_step, is_transposed = _ORIENTATIONS.get(header.orientation, (1, 1, False))
    pixels = convert_to_rgb8(header.decode())
    if (row_step, column_step) != (1, 1):
        pixels = cv2.flip(pixels, {(-1, 1): 0, (1, -1): 1, (-1, -1): -1}[row_step, column_step])
    return cv2.transpose(pixels) if is_transposed else pixels


def _is_large(image: Image.Image) -> bool:
    """Returns whether `image` is large enough that saving memory is worth extra time."""
    return image.width * image.height >= _LARGE_IMAGE_PIXELS


def _load_pixels(image: Image.Image) -> None:
    """glibc keeps freed blocks of up to 32 MB in each thread, so large images use larger ones."""
    if not _is_large(image):
        image.load()
        return
    Image.core.set_block_size(_LARGE_BLOCK_BYTES)
    try:
        image.load()
    finally:
        Image.core.set_block_size(_DEFAULT_BLOCK_BYTES)


def _decode_with_pillow(image: Image.Image) -> np.ndarray:
    _load_pixels(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        mode = image.mode
    elif image.has_transparency_data:
        mode = "RGBA"
    else:
        mode = "L" if image.mode in ("1", "L") else "RGB"

    def convert_to_array(region: Image.Image) -> np.ndarray:
        return np.asarray(region if region.mode == mode else region.convert(mode))

    if not _is_large(image):
        return convert_to_array(image)
    # Converting the whole image at once would make two more copies of it.
    sample = convert_to_array(image.crop((0, 0, 1, 1)))
    pixels = np.empty((image.height, image.width, *sample.shape[2:]), sample.dtype)
    for rows in split_rows(image.height, image.width):
        pixels[rows] = convert_to_array(image.crop((0, rows.start, image.width, rows.stop)))
    return pixels


def _decode_with_opencv(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise InputError("cannot read the image: its data is damaged or truncated")
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB)
