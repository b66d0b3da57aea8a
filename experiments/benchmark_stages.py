"""Times each stage of each method, next to its roofline bound from operations and bytes.

python experiments/benchmark_stages.py --photo=photo.jpg
"""

from collections.abc import Sequence

from absl import app, flags

from lib.flags import define_methods_flag, define_trunk_dir_flag, start_script
from lib.stage_benchmark import run_stage_benchmark
from proposal_jax.cli.common import exit_on_bad_input

FLAGS = flags.FLAGS
flags.DEFINE_string("photo", None, "An image file.", required=True)
define_methods_flag()
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        print(run_stage_benchmark(FLAGS.methods, FLAGS.photo, FLAGS.trunk_dir))


if __name__ == "__main__":
    app.run(main)
