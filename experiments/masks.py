"""Measures the mask IoU given each object's true box, and the time and memory for proposals.

python experiments/masks.py --data_dir=coco/val2017 \\
    --annotations=coco/annotations/instances_val2017.json
"""

import functools
import itertools
from collections.abc import Sequence

from absl import app, flags

import proposal_jax as pj
from lib import mask_benchmark, timing
from lib.flags import define_limit_flag, define_trunk_dir_flag, start_script
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.inference.preprocessing import resize_pixels
from proposal_jax.utils.markdown import format_markdown_table

TIMED_IMAGE_COUNT = 10
LARGE_SHAPE = 3000, 4000

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "COCO's image directory, or a VOC directory.", required=True)
flags.DEFINE_string("annotations", None, "A COCO file with segmentations.")
flags.DEFINE_string("split", "test", "Without --annotations: a list in ImageSets/Segmentation.")
flags.DEFINE_string("head", "masks", "The shipped head, or a trained head's directory.")
flags.DEFINE_bool("timing", True, "Time the head and OpenCV's GrabCut.")
define_limit_flag()
define_trunk_dir_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input():
        if FLAGS.annotations:
            images = mask_benchmark.read_coco_masks(FLAGS.annotations, FLAGS.data_dir)
        else:
            images = mask_benchmark.read_voc_masks(FLAGS.data_dir, FLAGS.split)
        head = pj.load_mask_head(FLAGS.head, trunk_dir=FLAGS.trunk_dir)
        segment = functools.partial(pj.predict_masks, head=head)
        images, timed_images = itertools.tee(itertools.islice(images, FLAGS.limit))
        sample = [image.pixels for image in itertools.islice(timed_images, TIMED_IMAGE_COUNT)]
        del timed_images  # it would keep every later image in memory
        segmenters: dict[str, mask_benchmark.Segmenter] = {
            "mask head": segment,
            "filled box": mask_benchmark.fill_boxes,
        }
        print(f"Trained on {head.trained_on}.\n")
        print(format_markdown_table(mask_benchmark.measure_accuracy(segmenters, images)))
        if FLAGS.timing:
            boxes = [result.boxes for result in pj.propose_many(sample, "cascade", 100)]
            rows = [
                mask_benchmark.measure_time("mask head", segment, sample, boxes, 100),
                mask_benchmark.measure_time(
                    "GrabCut", mask_benchmark.run_grabcut, sample, boxes, 1
                ),
            ]
            large_image = resize_pixels(sample[0], LARGE_SHAPE)
            large_boxes = pj.propose(large_image, "cascade").boxes
            rows.append(
                mask_benchmark.measure_time(
                    "mask head, 12 megapixels", segment, [large_image], [large_boxes], 1000
                )
            )
            print(f"\n{timing.describe_hardware()}\n\n{format_markdown_table(rows)}")


if __name__ == "__main__":
    app.run(main)
