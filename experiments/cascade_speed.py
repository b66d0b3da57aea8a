"""Zhang and Torr's Fig. 4 and Table 5: the time of `cascade_paper` against K, filter size and R.

python experiments/cascade_speed.py --data_dir=VOCdevkit/VOC2007 --workdir=runs/speed

Each measurement is cached, and the same command resumes.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib.cascade_studies import run_speed_sweep
from lib.datasets import DatasetSpec, load_dataset
from lib.flags import define_study_flags, define_sweep_flags, parse_setting_overrides, start_script
from lib.result_cache import Workdir
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.core.settings import apply_overrides
from proposal_jax.methods.cascade.settings import CASCADE_PAPER_SETTINGS

FLAGS = flags.FLAGS
flags.DEFINE_integer("limit", 10, "The number of images to time.", lower_bound=1)
flags.DEFINE_multi_integer("filter_size", [2, 4, 8, 16], "W and H, the filter's size; repeatable.")
flags.DEFINE_multi_integer("segments", [1, 2, 4], "R, the number of segments; repeatable.")
define_study_flags()
SETTING_FIELDS = define_sweep_flags(swept_settings=("filter_size", "segments"))


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        settings = apply_overrides(CASCADE_PAPER_SETTINGS, parse_setting_overrides(SETTING_FIELDS))
        report = run_speed_sweep(
            load_dataset(DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit)),
            settings,
            size_counts=list(map(int, FLAGS.sizes)),
            segment_counts=FLAGS.segments,
            filter_sizes=FLAGS.filter_size,
            workdir=Workdir(Path(FLAGS.workdir), FLAGS.overwrite),
        )
        print(report)


if __name__ == "__main__":
    app.run(main)
