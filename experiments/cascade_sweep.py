"""Zhang and Torr's Fig. 5 to 9 and Tables 2 and 3: 16 solver pairs, for each K and seed.

python experiments/cascade_sweep.py --data_dir=VOCdevkit/VOC2007 --workdir=runs/sweep

The results of each K and seed are cached, and the same command resumes.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import cascade_studies, cascade_sweep
from lib.flags import (
    define_calibration_flag,
    define_overlap_flag,
    define_study_flags,
    define_sweep_flags,
    parse_setting_overrides,
    start_script,
)
from lib.result_cache import Workdir
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.core.settings import apply_overrides

FLAGS = flags.FLAGS
flags.DEFINE_integer("seeds", 3, "The number of training runs per cascade.", lower_bound=1)
define_calibration_flag()
define_study_flags()
define_overlap_flag()
SETTING_FIELDS = define_sweep_flags(swept_settings=("stage1_solver", "stage2_solver", "classes"))


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        config = cascade_studies.SweepConfig(
            data_dir=FLAGS.data_dir,
            split=FLAGS.split,
            settings=apply_overrides(
                cascade_sweep.BASE_SETTINGS, parse_setting_overrides(SETTING_FIELDS)
            ),
            size_counts=list(map(int, FLAGS.sizes)),
            calibration_image_count=FLAGS.calibration_images,
            allow_train_overlap=FLAGS.allow_train_overlap,
        )
        workdir = Workdir(Path(FLAGS.workdir), FLAGS.overwrite)
        print(cascade_studies.run_solver_sweep(config, FLAGS.seeds, workdir))


if __name__ == "__main__":
    app.run(main)
