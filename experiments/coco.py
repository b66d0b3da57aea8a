"""Evaluates a method on COCO-format data, as pycocotools does when it ignores categories.

python experiments/coco.py --annotations=coco/annotations/instances_val2017.json \\
    --images=coco/val2017 --workdir=runs/coco
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import evaluation_run
from lib.datasets import DatasetSpec
from lib.flags import (
    define_inference_flags,
    define_method_flags,
    define_overlap_flag,
    parse_setting_overrides,
    start_script,
)
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.registry import DEFAULT_METHOD

# The 20 VOC classes, under their COCO names.
VOC_CLASSES = (
    "airplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "couch",
    "cow",
    "dining table",
    "dog",
    "horse",
    "motorcycle",
    "person",
    "potted plant",
    "sheep",
    "train",
    "tv",
)

FLAGS = flags.FLAGS
flags.DEFINE_string("annotations", None, "The JSON file of instances.", required=True)
flags.DEFINE_string("images", None, "The root directory of its image file names.", required=True)
flags.DEFINE_string("workdir", None, "Output directory for metrics.json and plots.", required=True)
flags.DEFINE_bool("overwrite", False, "Replace results of another configuration in --workdir.")
define_method_flags(DEFAULT_METHOD)
define_inference_flags()
define_overlap_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    experiment = evaluation_run.Experiment(
        dataset=DatasetSpec(FLAGS.images, limit=FLAGS.limit, annotations=FLAGS.annotations),
        method=FLAGS.method,
        settings=parse_setting_overrides(),
        max_proposals=FLAGS.max_proposals,
    )
    options = evaluation_run.RunOptions(
        protocol="coco",
        voc_classes=VOC_CLASSES,
        overwrite=FLAGS.overwrite,
        batch_size=FLAGS.batch_size,
        trunk_dir=FLAGS.trunk_dir,
        allow_train_overlap=FLAGS.allow_train_overlap,
    )
    with exit_on_bad_input():
        print(evaluation_run.run_experiment(experiment, Path(FLAGS.workdir), options))


if __name__ == "__main__":
    app.run(main)
