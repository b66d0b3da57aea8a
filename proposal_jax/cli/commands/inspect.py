"""`proposal-jax inspect`."""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

from proposal_jax.cli.common import print_status
from proposal_jax.cli.outputs import add_image_overwrite_flag, resolve_drawing_paths
from proposal_jax.data.images import ImageError, open_reduced_image
from proposal_jax.data.pixels import compute_resized_shape
from proposal_jax.errors import InputError, validate_integer
from proposal_jax.inference.preprocessing import resize_pixels
from proposal_jax.proposal_files.formats.keys import get_relative_path
from proposal_jax.proposal_files.formats.native import ProposalFile
from proposal_jax.proposal_files.records import ImageRecord
from proposal_jax.visualization import draw, draw_contact_sheet, save_drawing

DESCRIPTIONS = {"inspect": "Print a native proposal file's metadata, and draw a contact sheet."}

_THUMBNAIL_SIDE = 320
_MAX_IMAGE_COUNT = 400
_PLACEHOLDER_GRAY = 96


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="A file in the native format.")
    parser.add_argument(
        "--images",
        type=Path,
        help="The directory of the images. Default: one with their directory's name, beside FILE.",
    )
    parser.add_argument(
        "--draw",
        type=Path,
        default=Path("contact_sheet.png"),
        metavar="OUT.png",
        help="The contact sheet. Default: contact_sheet.png.",
    )
    parser.add_argument(
        "--image_count", type=int, default=12, help="Evenly spaced images to draw. Default: 12."
    )
    parser.add_argument(
        "--draw_count", type=int, default=10, help="The boxes to draw on each. Default: 10."
    )
    add_image_overwrite_flag(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Prints the metadata as JSON, and writes the contact sheet."""
    validate_integer("--image_count", arguments.image_count, 1, _MAX_IMAGE_COUNT)
    validate_integer("--draw_count", arguments.draw_count, 0, 1000)
    if arguments.images and not arguments.images.is_dir():
        raise InputError(f"{arguments.images}: no such directory")
    with ProposalFile(arguments.file) as saved:
        index = saved.read_index()
        unreadable_count = sum(not any(size) for _, size in index)
        print(json.dumps(saved.about | {"unreadable_images": unreadable_count}, indent=2))
        ids = [image.id for image, size in index if any(size)]
        rows = (
            np.linspace(0, len(ids) - 1, min(arguments.image_count, len(ids))).round().astype(int)
        )
        records = [saved.record(ids[row]) for row in rows.tolist()]
    if not records:
        return
    paths = [_find_image(saved, record, arguments.images) for record in records]
    resolve_drawing_paths([arguments.file], arguments.draw, arguments.overwrite, paths)
    thumbnails = {
        f"{record.name.id}: {len(record.proposals):,} boxes": _draw_thumbnail(
            record, path, saved.about["exif"], arguments.draw_count
        )
        for record, path in zip(records, paths, strict=True)
    }
    save_drawing(draw_contact_sheet(thumbnails), arguments.draw)
    print_status(f"Wrote {arguments.draw}.")


def _find_image(saved: ProposalFile, record: ImageRecord, directory: Path | None) -> Path:
    """The file stores no absolute path, only the name of each image's parent directory."""
    if directory:
        return directory / get_relative_path(record.name, saved.about["source"])
    return saved.path.parent / record.name.file


def _draw_thumbnail(record: ImageRecord, path: Path, exif: bool, box_count: int) -> Image.Image:
    """Draws on gray if the image is unavailable."""
    shape = compute_resized_shape(record.size, _THUMBNAIL_SIDE)
    try:
        with open_reduced_image(path, lambda _: _THUMBNAIL_SIDE, exif) as image:
            if image.size != record.size:
                raise ImageError(path, "has another size than the proposals' image")
            pixels = resize_pixels(image.pixels, shape)
    except ImageError as error:
        print_status(f"warning: {error}; pass --images")
        pixels = np.full((*shape, 3), _PLACEHOLDER_GRAY, np.uint8)
    scale = np.tile(np.divide(shape, record.size)[::-1], 2)
    return draw(pixels, record.proposals.boxes[:box_count] * scale)
