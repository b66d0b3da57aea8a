"""Measures the time and peak memory of the proposal-file commands as jobs and exports grow.

python experiments/benchmark_files.py --data_dir=VOCdevkit/VOC2007 --scratch=/tmp

Peak memory is measured in a separate process per command. The exports need 12 GB in --scratch.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import app, flags

import proposal_jax as pj
from lib import timing
from lib.flags import start_script
from lib.timing import get_peak_gigabytes
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.core.filtering import BoxFilter
from proposal_jax.data.entries import ImageSource
from proposal_jax.data.sources import read_source
from proposal_jax.evaluation.matching import VOC_PROTOCOLS
from proposal_jax.proposal_files.formats.native import compute_ids_checksum
from proposal_jax.proposal_files.formats.registry import NATIVE_FORMAT, export_proposals
from proposal_jax.proposal_files.generate import generate_proposals
from proposal_jax.proposal_files.job import Job, Shard
from proposal_jax.proposal_files.reader import pair_proposals
from proposal_jax.proposal_files.records import ImageKey, ImageRecord, ProposalDataset
from proposal_jax.utils.markdown import Row, format_markdown_table

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A VOC-format directory.", required=True)
flags.DEFINE_string("split", "test", "The split to run on.")
flags.DEFINE_string("scratch", None, "The directory for temporary files. Default: the system's.")
flags.DEFINE_list(
    "rates", ["cascade:2000", "contour_symmetry:40"], "METHOD:IMAGE_COUNT pairs, for throughput."
)
flags.DEFINE_list("growth", ["5000", "50000"], "Image counts of jobs, which repeat the images.")
flags.DEFINE_integer("exported", 100_000, "The count of 2,000-box images to export; 0 skips this.")
flags.DEFINE_list(
    "formats", ["detectron2", "detectron1", "mmdetection", "mat"], "The formats to export."
)
flags.DEFINE_bool("scoring", True, "Generate, merge and evaluate 5,000 boxes per image.")

_REPEAT_COUNT = 3
_EXPORTED_BOX_COUNT = 2000
_SHARD_COUNT = 2


def measure_command(*arguments: object) -> dict[str, float]:
    """Returns the wall time and the peak memory of one `proposal-jax` command."""
    command = [sys.executable, "-m", "proposal_jax", *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return {"seconds": time.perf_counter() - start_time, "peak GB": get_peak_gigabytes(usage)}


def measure_throughput(source: ImageSource, method: str, image_count: int, directory: Path) -> Row:
    """Times warm `propose_many` and `generate` alternately. The latter includes the export."""
    model = pj.load(method)
    entries = source.entries[:image_count]
    job = Job(source._replace(entries=entries), method, model, BoxFilter(), exif=True)
    paths = [entry.path for entry in entries]
    output = directory / "throughput"
    list(pj.propose_many(paths[:1], model))
    timings = [
        (
            timing.measure_seconds(lambda: sum(1 for _ in pj.propose_many(paths, model))),
            timing.measure_seconds(
                lambda: generate_proposals(job, output, NATIVE_FORMAT, overwrite=True)
            ),
        )
        for _ in range(_REPEAT_COUNT)
    ]
    propose_ms, generate_ms = (
        1000 * statistics.median(seconds) / len(entries) for seconds in zip(*timings, strict=True)
    )
    return {
        "method": method,
        "propose_many, ms": propose_ms,
        "generate, ms": generate_ms,
        "relative throughput": propose_ms / generate_ms,
        "kB per image": output.stat().st_size / len(entries) / 1000,
    }


def measure_job(source: ImageSource, image_count: int, directory: Path) -> Row:
    """Measures `generate` on `image_count` symbolic links to the images of `source`."""
    link_directory = directory / f"links{image_count}"
    link_directory.mkdir()
    for index, entry in zip(range(image_count), itertools.cycle(source.entries)):
        (link_directory / f"{index}.jpg").symlink_to(entry.path)
    options = f"--output={directory / 'job'}", "--method=cascade", "--overwrite"
    return {"images": image_count, **measure_command("generate", link_directory, *options)}


def write_repeated_proposals(source: ImageSource, image_count: int, output: Path) -> None:
    """Writes a native file in which every image has the proposals of the first image."""
    model = pj.load("cascade", _EXPORTED_BOX_COUNT)
    image = pj.read_image(source.entries[0].path)
    proposals = pj.propose(image, model)
    image_keys = [ImageKey(f"{index:06}", f"images/{index:06}.jpg") for index in range(image_count)]
    ids_checksum = compute_ids_checksum(key.id for key in image_keys)
    metadata = Job(source, "cascade", model, BoxFilter(), exif=True).get_metadata()
    metadata["source"] = source.metadata | {"images": image_count, "ids_crc32": ids_checksum}

    def iterate_records() -> Iterator[ImageRecord]:
        return (ImageRecord(key, image.shape[:2], "", proposals) for key in image_keys)

    dataset = ProposalDataset(metadata, image_keys, iterate_records)
    export_proposals(dataset, NATIVE_FORMAT, output, overwrite=False)


def measure_exports(source: ImageSource, directory: Path) -> list[Row]:
    """Measures `convert` to every format in `--formats`."""
    native_path = directory / "native"
    output = directory / "exported"
    write_repeated_proposals(source, FLAGS.exported, native_path)
    rows: list[Row] = []
    for format in FLAGS.formats:
        usage = measure_command("convert", native_path, f"--output={output}", f"--format={format}")
        paths = list(output.iterdir()) if output.is_dir() else [output]
        byte_count = sum(path.stat().st_size for path in paths)
        rows.append({"format": format, **usage, "file GB": byte_count / 1e9})
        if output.is_dir():
            shutil.rmtree(output)
        else:
            output.unlink()
    return rows


def measure_evaluation(directory: Path) -> list[Row]:
    """Measures sharded `generate`, `merge` and `evaluate`, with 5,000 boxes per image."""
    output = directory / "evaluated"
    data = FLAGS.data_dir, f"--split={FLAGS.split}"
    # Without NMS, the cascade yields 5,000 boxes.
    method = "--method=cascade", "--max_proposals=5000", "--windows_per_size=300", "--nms_radius=0"
    generate = "generate", *data, *method, f"--output={output}", f"--shards={_SHARD_COUNT}"
    shards = [Shard(rank, _SHARD_COUNT) for rank in range(_SHARD_COUNT)]
    commands = {
        **{
            f"generate, shard {rank} of {total}": (*generate, f"--shard={rank}")
            for rank, total in shards
        },
        "merge": ("merge", *(shard.get_path(output) for shard in shards), f"--output={output}"),
        **{
            f"evaluate, {protocol}": ("evaluate", output, *data, f"--protocol={protocol}")
            for protocol in VOC_PROTOCOLS
        },
    }
    rows = [{"command": name, **measure_command(*command)} for name, command in commands.items()]
    dataset = pj.read_voc(FLAGS.data_dir, FLAGS.split)
    proposals = list(pair_proposals(dataset, output).iterate_proposals())
    min_box_count = min(map(len, proposals))
    name = f"pj.evaluate, all three; {len(proposals)} images of {min_box_count} boxes or more"
    seconds = timing.measure_seconds(pj.evaluate, dataset, proposals, VOC_PROTOCOLS)
    return [*rows, {"command": name, "seconds": seconds, "peak GB": None}]


def print_table(rows: Sequence[Row]) -> None:
    """Prints `rows` as Markdown, unless there are none."""
    if rows:
        print(f"\n{format_markdown_table(rows)}", flush=True)


def main(arguments: Sequence[str]) -> None:
    start_script(arguments)
    with exit_on_bad_input(), tempfile.TemporaryDirectory(dir=FLAGS.scratch) as scratch_path:
        source = read_source(FLAGS.data_dir, FLAGS.split)
        directory = Path(scratch_path)
        print(timing.describe_hardware())
        # First, while this process is small: a child's peak starts from its parent's size.
        print_table([measure_job(source, int(count), directory) for count in FLAGS.growth])
        print_table(measure_exports(source, directory) if FLAGS.exported else [])
        print_table(measure_evaluation(directory) if FLAGS.scoring else [])
        cases = (case.rpartition(":") for case in FLAGS.rates)
        print_table(
            [
                measure_throughput(source, method, int(count), directory)
                for method, _, count in cases
            ]
        )


if __name__ == "__main__":
    app.run(main)
