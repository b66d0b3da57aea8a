"""Fig. 5 of Ke et al.: the gain of each step over Selective Search, then of the default method.

python experiments/ablation.py --data_dir=VOCdevkit/VOC2007 --workdir=runs/ablation

Results are cached every 50 images. The same command, or one with a higher --limit, resumes.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from lib import ablation, bootstrap
from lib.datasets import DatasetSpec, load_dataset
from lib.flags import define_limit_flag, define_study_flags, define_trunk_dir_flag, start_script
from lib.result_cache import Workdir
from proposal_jax.cli.common import exit_on_bad_input, show_progress

STEP_NAMES = list(ablation.STEPS)

FLAGS = flags.FLAGS
flags.DEFINE_multi_enum("steps", STEP_NAMES, STEP_NAMES, "The steps to run; repeatable.")
flags.DEFINE_enum("search", "quality", ["fast", "quality"], "The search of the paper's steps.")
flags.DEFINE_string("network", "vgg16", "The network of the paper's steps; light is much faster.")
define_limit_flag()
define_trunk_dir_flag()
define_study_flags(split="val")


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        dataset = load_dataset(DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit))
        models = {
            step: ablation.load_step_model(step, FLAGS.search, FLAGS.network, FLAGS.trunk_dir)
            for step in FLAGS.steps
        }
        workdir = Workdir(Path(FLAGS.workdir), FLAGS.overwrite)
        workdir.validate_report(["fig5"])
        evaluations = ablation.run_ablation(models, dataset, workdir, show_progress)
        title = f"{len(dataset)} images of {FLAGS.split}, protocol dollar, IoU 0.7"
        tables = {
            f"{title}, with 95% intervals": bootstrap.tabulate_recall(evaluations),
            "Paired differences": ablation.tabulate_gains(evaluations),
        }
        print(workdir.write_report(tables, {"fig5": ablation.plot_results(evaluations)}))


if __name__ == "__main__":
    app.run(main)
