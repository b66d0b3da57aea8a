"""`proposal-jax train`."""

import argparse

import jax

import proposal_jax as pj
from proposal_jax.cli.common import print_status, show_progress
from proposal_jax.cli.flags import (
    SPLIT_HELP,
    TRUNK_DIR_HELP,
    add_setting_flags,
    parse_setting_flags,
)
from proposal_jax.registry import get_default_settings

DESCRIPTIONS = {
    "train": "Train or fine-tune a method on ground-truth boxes. The same command resumes a run."
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    methods = get_default_settings(trainable_only=True)
    parser.add_argument(
        "data_path", metavar="DATA", help="A VOC or YOLO directory, or a COCO .json file."
    )
    parser.add_argument("--images", help="For COCO or YOLO labels: the directory of their images.")
    parser.add_argument("--output", required=True, help="The output directory of the model.")
    parser.add_argument(
        "--split", help=f"{SPLIT_HELP} Default: trainval or train, if there are splits."
    )
    parser.add_argument(
        "--method", help=f"The method to train: {', '.join(methods)}. Default: cascade."
    )
    parser.add_argument(
        "--start", help="The pretrained model to fine-tune: a method name or a model directory."
    )
    parser.add_argument(
        "--hold_out",
        type=int,
        help="Images to evaluate on and not train on. Default: with --start, a fifth, up to 50.",
    )
    parser.add_argument(
        "--working_size",
        type=int,
        help="Resize images to this long side. Above 500, train on tiles.",
    )
    parser.add_argument("--trunk_dir", help=TRUNK_DIR_HELP)
    parser.add_argument("--seed", type=int, default=0, help="The random seed. Default: 0.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a model in --output.")
    add_setting_flags(parser, methods, training=True)


def run_command(arguments: argparse.Namespace) -> None:
    """Trains and saves a model."""
    model = pj.train(
        arguments.data_path,
        arguments.output,
        jax.random.key(arguments.seed % 2**32),
        split=arguments.split,
        images=arguments.images,
        method=arguments.method,
        start=arguments.start,
        settings=parse_setting_flags(vars(arguments)),
        overwrite=arguments.overwrite,
        trunk_dir=arguments.trunk_dir,
        hold_out=arguments.hold_out,
        working_size=arguments.working_size,
        progress=show_progress,
        report=print_status,
    )
    print(f"Saved {arguments.output}, trained on {model.trained_on}.")
