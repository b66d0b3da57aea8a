"""Trains the contour and symmetry branches in alternating phases, on BSDS500 and SYMMAX300.

python experiments/train_scsdn.py --bsds_dir=BSDS500 --symmax_dir=SYMMAX300 --workdir=runs/light

The same command resumes from the latest checkpoint. Settings default to those of `--recipe`.
"""

from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags

from lib.flags import define_setting_flags, parse_setting_overrides, start_script
from proposal_jax.checkpoints.io import validate_model_output
from proposal_jax.checkpoints.scsdn import save_network
from proposal_jax.cli.common import exit_on_bad_input, show_progress
from proposal_jax.core.settings import apply_overrides
from proposal_jax.networks.scsdn.settings import SCSDN_PRESETS, ScsdnSettings, get_backbone_name
from proposal_jax.registry import load_backbone
from proposal_jax.training.scsdn.datasets import read_training_examples
from proposal_jax.training.scsdn.trainer import train_branches

FLAGS = flags.FLAGS
flags.DEFINE_string("bsds_dir", None, "Contains data/images and data/groundTruth.", required=True)
flags.DEFINE_string("symmax_dir", None, "Contains human/train.", required=True)
flags.DEFINE_string("workdir", None, "The directory for checkpoints.", required=True)
flags.DEFINE_string("output", None, "The trained network's directory. Default: WORKDIR/network.")
flags.DEFINE_bool("overwrite", False, "Replace a network that is already in the output directory.")
flags.DEFINE_enum("recipe", "light", list(SCSDN_PRESETS), "Only paper fine-tunes the backbone.")
flags.DEFINE_string("trunk_dir", None, "Contains the backbone's weights. Default: download them.")
flags.DEFINE_integer("seed", 0, "Seeds the initial weights and the crops.", 0, 2**32 - 1)
flags.DEFINE_integer("hold_out", 0, "Exclude this many images of train, for validation.", 0)
flags.DEFINE_integer("save_every", 250, "Steps between checkpoints.", 1)
SETTING_FIELDS = define_setting_flags({"scsdn": ScsdnSettings()})


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        overrides = parse_setting_overrides(SETTING_FIELDS)
        settings = apply_overrides(SCSDN_PRESETS[FLAGS.recipe], overrides)
        workdir = Path(FLAGS.workdir)
        output_directory = Path(FLAGS.output or workdir / "network")
        validate_model_output(output_directory, FLAGS.overwrite)
        examples, trained_on = read_training_examples(
            settings, FLAGS.bsds_dir, FLAGS.symmax_dir, FLAGS.hold_out
        )
        params = train_branches(
            examples,
            load_backbone(get_backbone_name(settings.trunk), FLAGS.trunk_dir),
            settings,
            jax.random.key(FLAGS.seed),
            workdir / "checkpoints",
            FLAGS.save_every,
            show_progress,
        )
        save_network(params, settings, trained_on, output_directory, FLAGS.overwrite)
        print(f"Saved {output_directory}, trained on {trained_on}.")


if __name__ == "__main__":
    app.run(main)
