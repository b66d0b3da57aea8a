"""The output flags and reports that several commands share: drawings and proposal files."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from proposal_jax import visualization
from proposal_jax.cli.common import print_status
from proposal_jax.data.images import read_image_size
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.formats.registry import FORMATS, NATIVE_FORMAT
from proposal_jax.proposal_files.records import ImageProblem
from proposal_jax.utils import files


def add_drawing_flags(parser: argparse.ArgumentParser, purpose: str, required: bool) -> None:
    """Adds `--draw`, whose help starts with `purpose`, and `--overwrite`."""
    parser.add_argument(
        "--draw",
        type=Path,
        required=required,
        metavar="OUT.png",
        help=f"{purpose} Several images give OUT-1.png, OUT-2.png and so on.",
    )
    add_image_overwrite_flag(parser)


def add_plot_flags(parser: argparse.ArgumentParser, purpose: str, default: Path | None) -> None:
    """Adds `--plot`, whose help is `purpose`, and `--overwrite`."""
    parser.add_argument("--plot", type=Path, default=default, metavar="OUT.png", help=purpose)
    add_image_overwrite_flag(parser)


def add_image_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    """Adds the `--overwrite` of a command that draws."""
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace an image that is not an earlier drawing."
    )


def resolve_drawing_paths(
    image_paths: Sequence[files.PathLike],
    output: Path,
    overwrite: bool,
    other_inputs: Sequence[files.PathLike] = (),
) -> list[Path]:
    """Returns one output path per image, numbered from 1 if there are several.

    Raises:
        InputError: if a path cannot be written, or may not be replaced.
    """
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise InputError(f"{output}: a drawing needs an image extension, such as .png")
    if not output.parent.is_dir():
        raise InputError(f"{output.parent}: no such directory")
    numbers = range(1, len(image_paths) + 1)
    numbered_paths = [output.with_stem(f"{output.stem}-{number}") for number in numbers]
    paths = [output] if len(image_paths) == 1 else numbered_paths
    kind = files.OutputKind("an image", lambda path: bool(read_image_size(path)))
    inputs = files.identify_files([*image_paths, *other_inputs])
    for path in paths:
        is_drawing = files.is_output_kind(path, kind._replace(matches=visualization.is_drawing))
        files.validate_output_path(path, kind, overwrite or is_drawing, inputs)
    return paths


def add_proposal_file_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--output`, `--format`, `--masks` and `--overwrite`."""
    directory_formats = ", ".join(name for name, spec in FORMATS.items() if spec.is_directory)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        help=f"The output file; for {directory_formats}, a directory.",
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help=f"Default: inferred from the extension of --output, else {NATIVE_FORMAT}.",
    )
    parser.add_argument(
        "--masks", action="store_true", help="Add each box's mask, to yolo or coco_dataset."
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace an earlier output in the same format."
    )


def report_problems(problems: Sequence[ImageProblem], summary: str, remedy: str = "") -> None:
    """Prints `problems` and `summary`, and exits with status 1 if any image is unreadable."""
    for file, cause, is_unreadable in problems:
        print_status(f"{'unreadable' if is_unreadable else 'warning'}: {file}: {cause}")
    print_status(summary)
    if count := sum(problem.is_unreadable for problem in problems):
        sys.exit(f"error: {count} of the images could not be read, and have no boxes{remedy}")
