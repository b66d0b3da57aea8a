"""Times the contour and symmetry networks in one run.

python experiments/benchmark_maps.py --photo=photo.jpg
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import timing
from lib.flags import start_script
from lib.map_benchmark import measure_network
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.registry import NETWORKS
from proposal_jax.utils.markdown import format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("photo", None, "An image file; it is resized.", required=True)
flags.DEFINE_list("networks", list(NETWORKS), "Network names, or trained networks' directories.")
flags.DEFINE_integer("batch_size", 1, "Images per call of network.apply.", lower_bound=1)


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        image_path = Path(FLAGS.photo)
        rows = [measure_network(name, image_path, FLAGS.batch_size) for name in FLAGS.networks]
        print(timing.describe_hardware(), format_markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    app.run(main)
