"""Fine-tunes on a few images of one class, and evaluates on others before and after.

python experiments/fine_tuning.py --annotations=coco/annotations/instances_train2017.json \\
    --images=coco/train2017 --classes=donut,zebra
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags

import proposal_jax as pj
from lib.flags import define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input, show_progress
from proposal_jax.data.annotations import filter_images_by_class
from proposal_jax.data.datasets import read_dataset
from proposal_jax.training.held_out import describe_recall

FLAGS = flags.FLAGS
flags.DEFINE_string("annotations", None, "A COCO file, or a VOC or YOLO directory.", required=True)
flags.DEFINE_string("images", None, "For COCO or YOLO labels: the directory of their images.")
flags.DEFINE_list("classes", None, "One model is fine-tuned for each.", required=True)
flags.DEFINE_string("start", "refined", "The model to fine-tune.")
flags.DEFINE_integer("training_images", 20, "The class's first images, by file name.", 1)
flags.DEFINE_integer("evaluation_images", 100, "The images that follow those.", 1)
flags.DEFINE_float("epochs", None, "Default: the number of steps that train chooses.")
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input(), tempfile.TemporaryDirectory() as directory:
        dataset = read_dataset(FLAGS.annotations, images=FLAGS.images)
        dataset.sort(key=lambda image: image.path.name)
        initial_model = pj.load(FLAGS.start, trunk_dir=FLAGS.trunk_dir)
        for index, name in enumerate(FLAGS.classes):
            images = filter_images_by_class(dataset, [name])
            model = pj.train(
                [
                    image.select_objects(~image.difficult)
                    for image in images[: FLAGS.training_images]
                ],
                Path(directory, str(index)),
                jax.random.key(0),
                start=FLAGS.start,
                settings={"epochs": FLAGS.epochs} if FLAGS.epochs else None,
                trunk_dir=FLAGS.trunk_dir,
                progress=show_progress,
            )
            held_out = images[FLAGS.training_images :][: FLAGS.evaluation_images]
            print(f"{name}, before: {describe_recall(initial_model, held_out)}")
            print(f"{name}, after: {describe_recall(model, held_out)}", flush=True)


if __name__ == "__main__":
    app.run(main)
