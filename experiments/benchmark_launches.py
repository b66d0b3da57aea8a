"""Counts each method's kernel launches for one batch on an H100. It needs jax[cuda13], but no GPU.

python experiments/benchmark_launches.py --data_dir=VOCdevkit/VOC2007 --methods=refined,sas

Launches run in sequence, so their number bounds a batch's time from below. The iterations of each
data-dependent loop are measured, by running the same vectorized program on the CPU.
"""

from collections.abc import Sequence

import jax
from absl import app, flags

from lib import launch_benchmark
from lib.datasets import DatasetSpec, load_dataset
from lib.flags import define_methods_flag, define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.registry import load
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC-format directory.", required=True)
flags.DEFINE_string("split", "val", "The split whose first images form the batch.")
flags.DEFINE_integer("batch_size", 32, "The number of images.", lower_bound=1)
flags.DEFINE_integer("max_proposals", 1000, "The maximum number of boxes per image.", lower_bound=1)
define_methods_flag()
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # the compile time is reported
    with exit_on_bad_input():
        dataset = load_dataset(DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.batch_size))
        image_paths = [image.path for image in dataset]
        device = launch_benchmark.describe_h100()
        rows = []
        for method in FLAGS.methods:
            model = load(method, FLAGS.max_proposals, trunk_dir=FLAGS.trunk_dir)
            report = launch_benchmark.measure_launches(model, image_paths, FLAGS.batch_size, device)
            rows.append({"method": method, **report.summary})
            loop_rows = [{"method": method, **row} for row in report.loops]
            print(format_markdown_table(loop_rows), end="\n\n", flush=True)
        print(format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
