"""`proposal-jax generate`."""

import argparse
import os
import sys
from pathlib import Path

from proposal_jax.cli.common import exit_on_bad_input, print_status, show_progress
from proposal_jax.cli.flags import (
    SPLIT_HELP,
    add_filter_flags,
    add_method_flags,
    load_model_from_flags,
    parse_filter_flags,
)
from proposal_jax.cli.outputs import add_proposal_file_flags, report_problems
from proposal_jax.core.filtering import BoxFilter
from proposal_jax.data.entries import ImageSource
from proposal_jax.data.sources import read_source
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.distributed import generate_distributed, initialize_distributed
from proposal_jax.proposal_files.formats.registry import choose_format, validate_output
from proposal_jax.proposal_files.generate import generate_proposals
from proposal_jax.proposal_files.job import Job, Shard
from proposal_jax.proposal_files.records import ImageProblem
from proposal_jax.registry import load_mask_head

DESCRIPTIONS = {
    "generate": "Write the proposal file of a data set. The same command resumes a stopped job."
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="A directory of images, a list of paths, a VOC directory or a COCO .json file.",
    )
    parser.add_argument("--split", help=SPLIT_HELP)
    parser.add_argument(
        "--images", help="The directory that the paths of a COCO file or a list are relative to."
    )
    add_proposal_file_flags(parser)
    parser.add_argument(
        "--ignore_exif",
        dest="exif",
        action="store_false",
        help="Do not apply the EXIF orientation, for data loaders that ignore it.",
    )
    parser.add_argument(
        "--batch_size", type=int, help="Images per batch. Default: depends on the devices."
    )
    add_filter_flags(parser)
    group = parser.add_argument_group("multiple hosts")
    group.add_argument("--shard", type=int, help="The index of this host's shard, from 0.")
    group.add_argument("--shards", type=int, help="The number of shards.")
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="The address of shard 0's host, which then merges the shards.",
    )
    group.add_argument(
        "--distributed",
        action="store_true",
        help="Detect --shard, --shards and --coordinator from the cluster, such as Slurm.",
    )
    add_method_flags(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the output, or this host's shard of it."""
    output = arguments.output.absolute()
    shard = _parse_shard(arguments.shard, arguments.shards)
    format = choose_format(arguments.format, output, arguments.masks)
    if arguments.masks and shard and not (arguments.distributed or arguments.coordinator):
        raise InputError("a shard holds no masks; pass --masks to merge")
    box_filter = parse_filter_flags(arguments)
    source = read_source(arguments.source, arguments.split, arguments.images)
    validate_output(format, output, overwrite=True, inputs=[arguments.source])
    _report_skipped_files(source)
    summary = f"Wrote {arguments.output}: {len(source.entries):,} images, format {format}."
    if arguments.distributed or arguments.coordinator:
        shard = initialize_distributed(arguments.coordinator, shard)
        problems = _run_distributed(arguments, source, box_filter, output, format, shard)
        if shard.rank:
            summary = f"Finished shard {shard.rank}."
    else:
        problems = generate_proposals(
            _create_job(arguments, source, box_filter),
            output,
            format,
            shard=shard,
            overwrite=arguments.overwrite,
            batch_size=arguments.batch_size,
            progress=show_progress,
        )
        if shard:
            shard_path = shard.get_path(arguments.output)
            summary = f"Wrote {shard_path}. Pass all {shard.total} shards to merge."
    report_problems(problems, summary, "; repair them and run the same command again")


def _parse_shard(rank: int | None, total: int | None) -> Shard | None:
    if rank is None and total is None:
        return None
    if rank is None or total is None or not 0 <= rank < total:
        raise InputError(
            f"--shard is {rank} and --shards is {total}; pass --shards=N and a --shard from 0 to "
            "N - 1"
        )
    return Shard(rank, total)


def _report_skipped_files(source: ImageSource) -> None:
    if counts := source.skipped_counts:
        details = ", ".join(f"{count} {suffix}" for suffix, count in counts.items())
        print_status(f"Skipped {sum(counts.values())} other files: {details}")


def _create_job(arguments: argparse.Namespace, source: ImageSource, box_filter: BoxFilter) -> Job:
    """Loads the model, which starts the JAX backend, so it must follow `initialize_distributed`."""
    model = load_model_from_flags(arguments)
    print_status(f"The method's training data: {model.trained_on}.")
    mask_head = load_mask_head(trunk_dir=arguments.trunk_dir) if arguments.masks else None
    return Job(source, arguments.method, model, box_filter, arguments.exif, mask_head)


def _run_distributed(
    arguments: argparse.Namespace,
    source: ImageSource,
    box_filter: BoxFilter,
    output: Path,
    format: str,
    shard: Shard,
) -> list[ImageProblem]:
    try:
        with exit_on_bad_input():
            return generate_distributed(
                _create_job(arguments, source, box_filter),
                output,
                format,
                shard,
                overwrite=arguments.overwrite,
                batch_size=arguments.batch_size,
                progress=show_progress,
            )
    except SystemExit as error:  # JAX's exit handler would wait for the other hosts to finish
        print(error.code, file=sys.stderr, flush=True)
        os._exit(1)
