"""Runs the boundary benchmark, for contours on BSDS500 or symmetry axes on SYMMAX300.

python experiments/boundaries.py --bsds_dir=BSDS500 --workdir=runs/contour
python experiments/boundaries.py --bsds_dir=BSDS500 --symmax_dir=SYMMAX300 --branch=symmetry \\
    --networks=light,ridges --workdir=runs/symmetry
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib.boundary_benchmark import BoundaryConfig, run_boundary_benchmark
from lib.boundary_metrics import TOLERANCES
from lib.flags import define_limit_flag, define_overlap_flag, define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input

FLAGS = flags.FLAGS
flags.DEFINE_string("bsds_dir", None, "Contains data/images and data/groundTruth.", required=True)
flags.DEFINE_string("symmax_dir", None, "Contains human/test. Required for --branch=symmetry.")
flags.DEFINE_string("workdir", None, "Output directory for BRANCH.{json,png}.", required=True)
flags.DEFINE_enum("branch", "contour", list(TOLERANCES), "The map to evaluate.")
flags.DEFINE_list(
    "networks", "light", "light, vgg16, trained networks' directories, or the baseline ridges."
)
flags.DEFINE_string("split", "test", "The split to evaluate on.")
flags.DEFINE_integer("thresholds", 33, "The number of evenly spaced thresholds in (0, 1).", 1, 999)
flags.DEFINE_bool("overwrite", False, "Replace existing results in --workdir.")
define_limit_flag()
define_trunk_dir_flag()
define_overlap_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    config = BoundaryConfig(
        bsds_dir=FLAGS.bsds_dir,
        symmax_dir=FLAGS.symmax_dir,
        branch=FLAGS.branch,
        networks=FLAGS.networks,
        trunk_dir=FLAGS.trunk_dir,
        split=FLAGS.split,
        limit=FLAGS.limit,
        threshold_count=FLAGS.thresholds,
        allow_train_overlap=FLAGS.allow_train_overlap,
    )
    with exit_on_bad_input():
        print(run_boundary_benchmark(config, Path(FLAGS.workdir), FLAGS.overwrite))


if __name__ == "__main__":
    app.run(main)
