"""Trains on six of VOC's classes, and reports the recall of those and of the other fourteen.

python experiments/unseen.py --data_dir=VOCdevkit/VOC2007 --method=refined --workdir=runs/unseen

Repeating the command resumes the training, or reuses its model.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import evaluation_run
from lib.datasets import DatasetSpec, get_training_split
from lib.flags import (
    define_inference_flags,
    define_method_flags,
    define_overlap_flag,
    parse_setting_overrides,
    start_script,
)
from proposal_jax.cli.common import exit_on_bad_input

TRAINING_CLASSES = ("bird", "car", "cat", "cow", "dog", "sheep")  # as in Zhang and Torr's Table 4

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC-format directory.", required=True)
flags.DEFINE_string("workdir", None, "Output directory for the model.", required=True)
flags.DEFINE_string("split", "test", "The split to evaluate on.")
flags.DEFINE_bool("overwrite", False, "Replace a model of another configuration in --workdir.")
define_method_flags("cascade")
define_inference_flags()
define_overlap_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    experiment = evaluation_run.Experiment(
        dataset=DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit),
        method=FLAGS.method,
        settings={"classes": TRAINING_CLASSES} | parse_setting_overrides(),
        max_proposals=min(FLAGS.max_proposals, 1000),
        train_split=get_training_split(FLAGS.split),
    )
    options = evaluation_run.RunOptions(
        protocol="best_overlap",
        overwrite=FLAGS.overwrite,
        batch_size=FLAGS.batch_size,
        trunk_dir=FLAGS.trunk_dir,
        allow_train_overlap=FLAGS.allow_train_overlap,
    )
    with exit_on_bad_input():
        print(evaluation_run.run_unseen_experiment(experiment, Path(FLAGS.workdir), options))


if __name__ == "__main__":
    app.run(main)
