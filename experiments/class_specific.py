"""Zhang and Torr's Fig. 3: a cascade for each class and K, on the images that contain the class.

python experiments/class_specific.py --data_dir=VOCdevkit/VOC2007 --workdir=runs/classes

The results of each class and K are cached, and the same command resumes.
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

VOC2006_CLASSES = "bicycle,bus,car,cat,cow,dog,horse,motorbike,person,sheep"

FLAGS = flags.FLAGS
flags.DEFINE_list("each_of", VOC2006_CLASSES, "The classes. Default: the paper's ten.")
define_calibration_flag()
define_study_flags()
define_overlap_flag()
SETTING_FIELDS = define_sweep_flags(swept_settings=("classes",))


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
        print(cascade_studies.run_class_sweep(config, FLAGS.each_of, workdir))


if __name__ == "__main__":
    app.run(main)
