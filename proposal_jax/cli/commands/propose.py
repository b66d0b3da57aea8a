"""`proposal-jax propose`."""

import argparse
import json
import sys

import numpy as np

import proposal_jax as pj
from proposal_jax.cli.flags import (
    add_filter_flags,
    add_method_flags,
    load_model_from_flags,
    parse_filter_flags,
)
from proposal_jax.cli.outputs import add_drawing_flags, resolve_drawing_paths
from proposal_jax.errors import InputError
from proposal_jax.inference.api import stream_proposals
from proposal_jax.inference.masks import segment_boxes
from proposal_jax.visualization import blend_masks, save_drawing

DESCRIPTIONS = {
    "propose": "Print boxes (x0, y0, x1, y1) by descending score, as one JSON line per image."
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("image_paths", nargs="+", metavar="IMAGE")
    add_method_flags(parser)
    add_drawing_flags(parser, "Also draw the top-scoring boxes.", required=False)
    parser.add_argument(
        "--draw_count", type=int, default=10, help="The number of boxes to draw. Default: 10."
    )
    parser.add_argument("--draw_scores", action="store_true", help="Label boxes with their scores.")
    parser.add_argument("--masks", action="store_true", help="Draw each box's mask too.")
    add_filter_flags(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Prints, and optionally draws, the proposals of every image."""
    image_paths = arguments.image_paths
    drawing_paths = None
    if arguments.draw:
        drawing_paths = resolve_drawing_paths(image_paths, arguments.draw, arguments.overwrite)
    if arguments.draw_count < 0:
        raise InputError(f"--draw_count must be at least 0, not {arguments.draw_count}")
    if not drawing_paths and (arguments.masks or arguments.draw_scores):
        raise InputError("--masks and --draw_scores need --draw")
    box_filter = parse_filter_flags(arguments)
    model = load_model_from_flags(arguments)
    head = pj.load_mask_head(trunk_dir=arguments.trunk_dir) if arguments.masks else None
    results = stream_proposals(image_paths, model, 1, box_filter)
    for index, (image_path, proposals) in enumerate(zip(image_paths, results, strict=True)):
        if drawing_paths:
            top = proposals[: arguments.draw_count]
            image = pj.read_image(image_path)
            if head:
                image = blend_masks(
                    image, segment_boxes(image, top, head, model.working_size).iterate_windows()
                )
            drawing = pj.draw(image, top, scores=arguments.draw_scores)
            save_drawing(drawing, drawing_paths[index])
        record = {
            "image": image_path,
            "boxes": np.round(proposals.boxes.astype(float), 2).tolist(),
            "scores": np.round(proposals.scores.astype(float), 5).tolist(),
            "trained_on": model.trained_on,
        }
        print(json.dumps(record))
    sys.stdout.flush()
