"""Measures recall, time and memory on high-bit-depth, elongated, tiled and very large inputs.

python experiments/benchmark_inputs.py --data_dir=VOCdevkit/VOC2007

With --baseline, another checkout also runs each case, interleaved with this one.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from input_cases import CASES
from lib import SCRIPTS_DIRECTORY, timing
from lib.flags import start_script
from lib.input_benchmark import compare_checkouts
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC-format directory with a test split.", required=True)
flags.DEFINE_multi_enum("cases", list(CASES), list(CASES), "The cases to run; repeatable.")
flags.DEFINE_integer("limit", 120, "The number of images for recall.", lower_bound=12)
flags.DEFINE_integer("rounds", 1, "Runs per case; the table has the minimum.", lower_bound=1)
flags.DEFINE_string("baseline", None, "The directory of another checkout to compare with.")


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    checkouts = {"this checkout": SCRIPTS_DIRECTORY.parent}
    if FLAGS.baseline:
        checkouts["baseline"] = Path(FLAGS.baseline).absolute()
    for case in FLAGS.cases:
        rows = compare_checkouts(case, checkouts, FLAGS.data_dir, FLAGS.limit, FLAGS.rounds)
        print(format_markdown_table(rows), end="\n\n", flush=True)
    print(timing.describe_hardware())


if __name__ == "__main__":
    app.run(main)
