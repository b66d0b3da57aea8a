"""Times the command from start to exit, and `propose` on a tiny and on a very large JPEG file.

python experiments/benchmark_startup.py --photo=photo.jpg
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import latency, timing
from lib.flags import define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.registry import DEFAULT_METHOD
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("photo", None, "An image file; it is also resized.", required=True)
flags.DEFINE_list(
    "methods", [DEFAULT_METHOD, "cascade"], "Method names, or trained models' directories."
)
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        rows = [
            latency.measure_startup(method, Path(FLAGS.photo), FLAGS.trunk_dir)
            for method in FLAGS.methods
        ]
        table = format_markdown_table(latency.transpose_rows(rows))
        print(timing.describe_hardware(), table, sep="\n\n")


if __name__ == "__main__":
    app.run(main)
