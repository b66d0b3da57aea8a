"""Compares the recall and time of this library's methods and OpenCV's, and times each interface.

python experiments/benchmark.py --data_dir=VOCdevkit/VOC2007 --workdir=runs/benchmark \\
    --peer_python=.venv-peers/bin/python --bing_model=ObjectnessTrainedModel

--methods also takes the presets of voc07.py. With 5,000 boxes it produces Ke et al.'s Table 1 and
Fig. 6 to 8, and on COCO their Fig. 9. With --workdir, the same command resumes.
"""

from collections.abc import Sequence

from absl import app, flags

from lib.datasets import DatasetSpec
from lib.flags import define_inference_flags, define_methods_flag, define_overlap_flag, start_script
from lib.method_benchmark import PEER_LABELS, BenchmarkConfig, run_benchmark
from proposal_jax.cli.common import exit_on_bad_input

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "data_dir", None, "A VOC-format directory, or COCO's image directory.", required=True
)
flags.DEFINE_string("split", "test", "The split to evaluate on.")
flags.DEFINE_string("annotations", None, "A COCO-format file, instead of --split.")
flags.DEFINE_integer("max_proposals", 1000, "The maximum number of boxes per image.", lower_bound=1)
flags.DEFINE_multi_enum(
    "peers", "bing", list(PEER_LABELS), "OpenCV methods, or prior: trainval's boxes; repeatable."
)
flags.DEFINE_string("contours", "light", "The network that detects edges for edge_boxes.")
flags.DEFINE_string("peer_python", None, "A Python with opencv-contrib, for the OpenCV peers.")
flags.DEFINE_string("bing_model", None, "The directory of OpenCV's trained BING model.")
flags.DEFINE_bool("throughput", True, "Run every method and peer on all the images.")
flags.DEFINE_bool("latency", True, "Time single calls, batches, compilation and the command.")
flags.DEFINE_multi_integer("counts", [100, 5000], "Proposal counts, for --latency.", lower_bound=1)
flags.DEFINE_multi_integer("batches", [1, 64], "Batch sizes, for --latency.", lower_bound=1)
flags.DEFINE_string("workdir", None, "Output directory for cached results, tables and figures.")
flags.DEFINE_bool("overwrite", False, "Recompute and replace the cached results in --workdir.")
flags.DEFINE_string("output", None, "Also write the tables to this JSON file.")
define_methods_flag()
define_inference_flags()
define_overlap_flag()


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    config = BenchmarkConfig(
        dataset=DatasetSpec(FLAGS.data_dir, FLAGS.split, FLAGS.limit, FLAGS.annotations),
        methods=FLAGS.methods,
        max_proposals=FLAGS.max_proposals,
        batch_size=FLAGS.batch_size,
        trunk_dir=FLAGS.trunk_dir,
        peers=FLAGS.peers,
        peer_python=FLAGS.peer_python,
        bing_model=FLAGS.bing_model,
        contour_network=FLAGS.contours,
        measure_throughput=FLAGS.throughput,
        measure_latency=FLAGS.latency,
        latency_proposal_counts=FLAGS.counts,
        latency_batch_sizes=FLAGS.batches,
        allow_train_overlap=FLAGS.allow_train_overlap,
    )
    with exit_on_bad_input():
        print(run_benchmark(config, FLAGS.workdir, FLAGS.overwrite, FLAGS.output))


if __name__ == "__main__":
    app.run(main)
