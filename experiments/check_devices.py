"""Checks and times every method on the default device. Only recall needs a data set.

python experiments/check_devices.py --output=devices.json --data_dir=VOCdevkit/VOC2007

Each method runs in a separate process, with no compilation cache. A method that fails or times out
keeps its finished measurements, and sets the exit status to 1. With --data_dir, a second process
measures the recall on the CPU.
"""

import sys
from collections.abc import Sequence

from absl import app, flags

from lib import devices
from lib.datasets import DatasetSpec
from lib.flags import define_methods_flag, define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_float("timeout", 600, "The time limit per process, in seconds.", lower_bound=0)
flags.DEFINE_list("photos", [], "JPEG files to time. Default: of --data_dir, or scikit-image's.")
flags.DEFINE_string("data_dir", None, "A VOC-format directory, for AR@100 and AR@1000.")
flags.DEFINE_string("split", "test", "The split to evaluate on.")
flags.DEFINE_integer("limit", 200, "Evaluate on the first LIMIT images.", lower_bound=1)
flags.DEFINE_integer(
    "batch_size", None, "Images per device. Default: depends on the device.", lower_bound=1
)
flags.DEFINE_string("output", None, "Also write the results to this JSON file, after each method.")
define_methods_flag()
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        rows = []
        for row in devices.check_methods(
            FLAGS.methods,
            FLAGS.timeout,
            FLAGS.output,
            dataset=FLAGS.data_dir and DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit),
            image_paths=FLAGS.photos,
            batch_size=FLAGS.batch_size,
            trunk_dir=FLAGS.trunk_dir,
        ):
            rows.append(row)
            print(format_markdown_table([row]), end="\n\n", flush=True)
        if len(rows) > 1:
            print(format_markdown_table(rows))
        if failed_methods := [row["method"] for row in rows if row["status"] != "ok"]:
            sys.exit(f"error: failed or timed out: {', '.join(failed_methods)}")


if __name__ == "__main__":
    app.run(main)
