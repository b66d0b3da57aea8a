"""`proposal-jax convert` and `proposal-jax merge`, which take the same arguments."""

import argparse
from pathlib import Path

from proposal_jax.cli.common import show_progress
from proposal_jax.cli.flags import TRUNK_DIR_HELP, add_filter_flags, parse_filter_flags
from proposal_jax.cli.outputs import add_proposal_file_flags, report_problems
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.convert import convert_proposals
from proposal_jax.proposal_files.formats.keys import get_relative_path
from proposal_jax.proposal_files.formats.native import ProposalFile
from proposal_jax.proposal_files.formats.registry import choose_format
from proposal_jax.proposal_files.masks import MaskExport
from proposal_jax.registry import load_mask_head

DESCRIPTIONS = {
    "convert": "Convert a proposal file from the native format to another, and filter it.",
    "merge": "Merge all shards of one job into one proposal file.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="A native file, or all shards of one."
    )
    add_proposal_file_flags(parser)
    parser.add_argument(
        "--max_proposals", type=int, help="Keep this many of each image's best boxes. Default: all."
    )
    parser.add_argument("--images", type=Path, help="For --masks: the directory of the images.")
    parser.add_argument("--trunk_dir", help=TRUNK_DIR_HELP)
    add_filter_flags(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the input files as one output."""
    output = arguments.output.absolute()
    format = choose_format(arguments.format, output, arguments.masks)
    problems = convert_proposals(
        arguments.files,
        output,
        format,
        arguments.overwrite,
        show_progress,
        box_filter=parse_filter_flags(arguments),
        max_proposals=arguments.max_proposals,
        masks=_create_mask_export(arguments) if arguments.masks else None,
    )
    report_problems(problems, f"Wrote {arguments.output}, format {format}.")


def _create_mask_export(arguments: argparse.Namespace) -> MaskExport:
    if arguments.images is None:
        raise InputError("--masks needs --images, the directory of the images")
    with ProposalFile(arguments.files[0]) as saved:
        source = saved.about["source"]
    head = load_mask_head(trunk_dir=arguments.trunk_dir)
    return MaskExport(head, lambda image: arguments.images / get_relative_path(image, source))
