"""Trains the mask head on the instance masks of VOC2007 and the segments of BSDS500.

python experiments/train_masks.py --data_dir=VOCdevkit/VOC2007 --bsds_dir=BSDS500 \\
    --workdir=runs/masks

The same command resumes from the latest checkpoint.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags

from lib.flags import (
    define_setting_flags,
    define_trunk_dir_flag,
    parse_setting_overrides,
    start_script,
)
from proposal_jax.checkpoints.io import validate_model_output
from proposal_jax.checkpoints.masks import save_mask_head
from proposal_jax.cli.common import exit_on_bad_input, print_status, show_progress
from proposal_jax.data.segmentation import read_bsds_segments, read_voc_instances
from proposal_jax.methods.masks.model import MASK_BACKBONE
from proposal_jax.registry import load_backbone
from proposal_jax.training.masks.trainer import MaskTrainingSettings, train_mask_head

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC directory with SegmentationObject.", required=True)
flags.DEFINE_string("split", "trainval", "A list in ImageSets/Segmentation.")
flags.DEFINE_string("bsds_dir", None, "Contains data/images and data/groundTruth.", required=True)
flags.DEFINE_string("workdir", None, "The directory for checkpoints.", required=True)
flags.DEFINE_string("output", None, "The trained head's directory. Default: WORKDIR/head.")
flags.DEFINE_bool("overwrite", False, "Replace a head that is already in the output directory.")
flags.DEFINE_integer("seed", 0, "Seeds the initial weights and the crops.", 0, 2**32 - 1)
define_trunk_dir_flag()
SETTING_FIELDS = define_setting_flags({"masks": MaskTrainingSettings()})


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        settings = MaskTrainingSettings(**parse_setting_overrides(SETTING_FIELDS))
        output_directory = Path(FLAGS.output or Path(FLAGS.workdir, "head"))
        validate_model_output(output_directory, FLAGS.overwrite)
        instances = read_voc_instances(FLAGS.data_dir, FLAGS.split)
        segments = read_bsds_segments(FLAGS.bsds_dir, "train")
        segments += read_bsds_segments(FLAGS.bsds_dir, "val")
        trained_on = (
            f"ImageNet class labels, the instance masks of {Path(FLAGS.data_dir).resolve().name} "
            f"{FLAGS.split} ({len(instances)} images) and the segments of BSDS500 train and val "
            f"({len(segments)} images)"
        )
        params = train_mask_head(
            instances,
            segments,
            settings,
            load_backbone(MASK_BACKBONE, FLAGS.trunk_dir),
            jax.random.key(FLAGS.seed),
            Path(FLAGS.workdir, "checkpoints"),
            show_progress,
            print_status,
        )
        values = dataclasses.asdict(settings)
        save_mask_head(params, values, trained_on, output_directory, FLAGS.overwrite)
        print(f"Saved {output_directory}, trained on {trained_on}.")


if __name__ == "__main__":
    app.run(main)
