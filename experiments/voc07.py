"""Trains or loads a method, and evaluates it on PASCAL VOC2007 or another VOC-format directory.

python experiments/voc07.py --data_dir=VOCdevkit/VOC2007 --method=cascade --workdir=runs/cascade

The shipped model is used unless --train, --seed, --train_split or a setting that requires training
is passed. A trained model is saved to WORKDIR/model. The same command reuses it, and resumes.
"""

import sys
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
from lib.presets import PRESETS
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.evaluation.matching import VOC_PROTOCOLS

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "data_dir", None, "Contains Annotations, ImageSets and JPEGImages.", required=True
)
flags.DEFINE_string(
    "workdir", None, "Output directory for metrics.json, plots and any model.", required=True
)
flags.DEFINE_string("split", "test", "The split to evaluate on.")
flags.DEFINE_enum(
    "protocol", "best_overlap", VOC_PROTOCOLS, "For the tables and plots; metrics.json has all."
)
flags.DEFINE_bool("train", False, "Train even if no setting differs from the shipped model's.")
flags.DEFINE_string("train_split", None, "Default: train when evaluating on val, else trainval.")
flags.DEFINE_integer("seed", 0, "The training seed.", lower_bound=0, upper_bound=2**32 - 1)
flags.DEFINE_bool("overwrite", False, "Replace outputs of another configuration in --workdir.")
flags.DEFINE_enum("preset", None, list(PRESETS), "A method with settings, which flags override.")
define_method_flags("cascade")
define_inference_flags()
define_overlap_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    if FLAGS.preset and FLAGS["method"].present:
        sys.exit(f"error: --preset={FLAGS.preset} sets the method; omit --method={FLAGS.method}")
    method, preset_settings = PRESETS.get(FLAGS.preset, (FLAGS.method, {}))
    experiment = evaluation_run.Experiment(
        dataset=DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit),
        method=method,
        settings=preset_settings | parse_setting_overrides(),
        max_proposals=FLAGS.max_proposals,
        train=any((FLAGS.train, FLAGS["seed"].present, FLAGS.train_split)),
        train_split=FLAGS.train_split or get_training_split(FLAGS.split),
        seed=FLAGS.seed,
    )
    options = evaluation_run.RunOptions(
        protocol=FLAGS.protocol,
        overwrite=FLAGS.overwrite,
        batch_size=FLAGS.batch_size,
        trunk_dir=FLAGS.trunk_dir,
        allow_train_overlap=FLAGS.allow_train_overlap,
    )
    with exit_on_bad_input():
        print(evaluation_run.run_experiment(experiment, Path(FLAGS.workdir), options))


if __name__ == "__main__":
    app.run(main)
