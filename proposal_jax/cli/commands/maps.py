"""`proposal-jax maps`."""

import argparse

import proposal_jax as pj
from proposal_jax.cli.flags import TRUNK_DIR_HELP
from proposal_jax.cli.outputs import add_drawing_flags, resolve_drawing_paths
from proposal_jax.inference.maps import load_map_predictor, validate_working_size
from proposal_jax.inference.preprocessing import resize_long_side
from proposal_jax.inference.tiling import compute_working_length
from proposal_jax.registry import NETWORKS
from proposal_jax.visualization import save_drawing

DESCRIPTIONS = {"maps": "Draw images beside their contour and symmetry maps."}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("image_paths", nargs="+", metavar="IMAGE")
    add_drawing_flags(parser, "The output image.", required=True)
    parser.add_argument(
        "--network",
        default="light",
        help=f"{', '.join(NETWORKS)}, or a trained network's directory. Default: light.",
    )
    parser.add_argument("--trunk_dir", help=TRUNK_DIR_HELP)
    parser.add_argument(
        "--working_size",
        type=int,
        help="Resize images to this long side. Default: downscale to 500, and tile long images.",
    )
    parser.add_argument(
        "--thin",
        action="store_true",
        help="Apply non-maximum suppression to the maps, and draw them at the working size.",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Writes one drawing per image."""
    validate_working_size(arguments.working_size)
    image_paths = arguments.image_paths
    drawing_paths = resolve_drawing_paths(image_paths, arguments.draw, arguments.overwrite)
    predict_maps = load_map_predictor(
        arguments.network, arguments.trunk_dir, arguments.working_size
    )
    for image_path, drawing_path in zip(image_paths, drawing_paths, strict=True):
        image = pj.read_image(image_path)
        if arguments.thin:  # one-pixel curves would be invisible at full resolution
            length = compute_working_length(image.shape, arguments.working_size)
            image = resize_long_side(image, length)
        maps = predict_maps(image)
        panels = [pj.thin(strength).strength for strength in maps] if arguments.thin else maps
        save_drawing(pj.draw_maps(image, *panels), drawing_path)
