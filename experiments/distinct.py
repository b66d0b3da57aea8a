"""Measures the first ten boxes with and without the filter preset `distinct`, or sweeps it.

python experiments/distinct.py --data_dir=VOCdevkit/VOC2007 --split=val --limit=400 --sweep

It also counts the coins that 30 boxes find in scikit-image's sample.
"""

from collections.abc import Sequence

from absl import app, flags

import proposal_jax as pj
from lib import filter_study
from lib.datasets import DatasetSpec, load_dataset
from lib.flags import define_limit_flag, define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input, show_progress
from proposal_jax.registry import DEFAULT_METHOD
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC directory, or COCO's image directory.", required=True)
flags.DEFINE_string("split", "val", "The split to evaluate on.")
flags.DEFINE_string("annotations", None, "A COCO-format file, instead of --split.")
flags.DEFINE_string("method", DEFAULT_METHOD, "A method's name, or a trained model's directory.")
flags.DEFINE_bool("sweep", False, "Also try a grid of other limits.")
define_limit_flag()
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        spec = DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit, FLAGS.annotations)
        dataset = load_dataset(spec)
        model = pj.load(FLAGS.method, trunk_dir=FLAGS.trunk_dir)
        stream = pj.propose_many((image.path for image in dataset), model)
        proposals = list(show_progress(stream, "Proposing", len(dataset)))
        protocol = "coco" if FLAGS.annotations else "best_overlap"
        rows = filter_study.tabulate_filters(dataset, proposals, protocol, model, FLAGS.sweep)
        print(f"{len(dataset)} images, the first ten boxes at IoU 0.5\n")
        print(format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
