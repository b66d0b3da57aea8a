"""Measures one method on the default device, in a child process that may hang or crash.

The parent never initializes a JAX backend, so each child has all of the device's memory.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import skimage.data
from PIL import Image

from lib import SCRIPTS_DIRECTORY, latency, outputs, timing
from lib.datasets import DatasetSpec, load_dataset
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.core.model import WORKING_SIZE
from proposal_jax.data.images import read_image
from proposal_jax.evaluation.metrics import evaluate
from proposal_jax.inference.api import propose, propose_many
from proposal_jax.inference.platform import get_batching_policy
from proposal_jax.inference.preprocessing import resize_long_side
from proposal_jax.registry import load
from proposal_jax.utils import files
from proposal_jax.utils.markdown import Row

MEASUREMENTS = (
    *("first call, s", "propose, ms", "batch", "apply, images/s", "JPEG files, images/s"),
    "boxes as on the CPU",
)
_RECALL_COUNTS = 100, 1000
_MAX_TIMED_IMAGE_COUNT = 32
_SAMPLE_IMAGE_NAMES = "chelsea", "astronaut", "coffee", "rocket"  # in scikit-image's wheel
# -P keeps the working directory, which may hold another `lib`, off the module search path.
_CHILD_COMMAND = sys.executable, "-P", "-m", __name__
_REPORT_KIND = outputs.define_json_kind("a report of check_devices.py", ["device_checks"])


def measure_method(
    method: str,
    image_paths: Sequence[str],
    batch_size: int | None,
    trunk_dir: str | None,
    dataset: Sequence[Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields the hardware, each of `MEASUREMENTS`, and the recall on any `DatasetSpec` fields.

    Only the rate from JPEG files includes decoding. The comparison with the CPU's boxes is last,
    since it compiles for the CPU too.
    """
    yield {"hardware": timing.describe_hardware()}
    if dataset and not image_paths:
        annotations = load_dataset(DatasetSpec(*dataset))[:_MAX_TIMED_IMAGE_COUNT]
        image_paths = [str(image.path) for image in annotations]
    images = [read_image(path) for path in image_paths] or [
        resize_long_side(getattr(skimage.data, name)(), WORKING_SIZE)
        for name in _SAMPLE_IMAGE_NAMES
    ]
    model = load(method, trunk_dir=trunk_dir)
    yield {"first call, s": timing.measure_seconds(propose, images[0], model)}
    yield {"propose, ms": 1000 * latency.time_warm_propose(model, images)}
    batch_size = batch_size or get_batching_policy().device_batch_size
    images_per_second = 1 / latency.time_apply(model, images, batch_size)
    yield {"batch": batch_size, "apply, images/s": images_per_second}
    with tempfile.TemporaryDirectory() as directory:
        paths = [*map(Path, image_paths)] or _write_jpeg_files(images, Path(directory))
        seconds = latency.time_propose_many(model, paths, batch_size * jax.local_device_count())
    yield {"JPEG files, images/s": 1 / seconds}
    if dataset:
        yield from measure_recall(method, trunk_dir, dataset)
    cpu = jax.devices("cpu")[0]
    yield {"boxes as on the CPU": latency.compute_device_agreement(model, images, cpu)}


def measure_recall(
    method: str, trunk_dir: str | None, dataset: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    """Yields the average recall on the `DatasetSpec` with these fields, by best overlap."""
    annotations = load_dataset(DatasetSpec(*dataset))
    model = load(method, max(_RECALL_COUNTS), trunk_dir=trunk_dir)
    proposals = propose_many((image.path for image in annotations), model)
    evaluation = evaluate(annotations, proposals, ["best_overlap"])["best_overlap"]
    yield {f"AR@{count}": evaluation.average_recall(count) for count in _RECALL_COUNTS}


def _write_jpeg_files(images: Sequence[np.ndarray], directory: Path) -> list[Path]:
    paths = [directory / f"{index}.jpg" for index in range(len(images))]
    for pixels, path in zip(images, paths, strict=True):
        Image.fromarray(pixels).save(path, quality=90)
    return paths


def check_method(
    method: str, timeout: float, dataset: DatasetSpec | None = None, **arguments: Any
) -> dict[str, Any]:
    """Runs `measure_method` in a child process, and with a `dataset` measures the CPU's recall too.

    Each process has `timeout` seconds.

    Returns:
        A row whose `status` is "ok" or names the failure. A measurement not reached is None.
    """
    recall_names = [f"AR@{count}" for count in _RECALL_COUNTS] if dataset else []
    row = {"method": method, "hardware": None, **dict.fromkeys([*MEASUREMENTS, *recall_names])}
    common = {"method": method, "dataset": dataset and dataclasses.astuple(dataset)}
    results, status = _run_in_child(measure_method, common | arguments, timeout)
    row |= results
    if dataset:
        cpu_results: dict[str, Any] = {}
        if status == "ok":
            common["trunk_dir"] = arguments["trunk_dir"]
            cpu_results, status = _run_in_child(
                measure_recall, common, timeout, JAX_PLATFORMS="cpu"
            )
            status = status if status == "ok" else f"on the CPU: {status}"
        row |= {f"{name} on the CPU": cpu_results.get(name) for name in recall_names}
    return row | {"status": status}


def _run_in_child(
    function: Callable[..., object], arguments: dict[str, Any], timeout: float, **variables: str
) -> tuple[dict[str, Any], str]:
    """Returns what `function` yielded before it ended, and "ok" or the failure."""
    search_path = filter(None, [str(SCRIPTS_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(search_path)}
    results: dict[str, Any] = {}
    status = "ok"
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.jsonl")
        results_path.touch()
        command = [*_CHILD_COMMAND, json.dumps([function.__name__, arguments]), str(results_path)]
        try:
            child = subprocess.run(
                command, env=environment, capture_output=True, timeout=timeout, errors="replace"
            )
        except subprocess.TimeoutExpired:
            status = f"timed out after {timeout:g} s"
        else:
            if child.returncode:
                sys.stderr.write(child.stderr)
                last_line = child.stderr.strip().rpartition("\n")[2]
                status = f"failed with exit status {child.returncode}: {last_line}"
        for line in results_path.read_text(encoding="utf-8").split("\n")[:-1]:
            results |= json.loads(line)
    return results, status


def check_methods(
    methods: Sequence[str], timeout: float, output_path: str | None, **arguments: Any
) -> Iterator[Row]:
    """Yields `check_method` of each method, and rewrites any `output_path` with the rows so far."""
    if output_path:
        files.validate_output_path(output_path, _REPORT_KIND, overwrite=True)
    rows = []
    for method in methods:
        rows.append(check_method(method, timeout, **arguments))
        if output_path:
            outputs.write_json(output_path, {"device_checks": rows})
        yield rows[-1]


def _run_child(call_json: str, results_path: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # the first call includes compilation
    functions: dict[str, Any] = {
        function.__name__: function for function in (measure_method, measure_recall)
    }
    name, arguments = json.loads(call_json)
    with exit_on_bad_input(), Path(results_path).open("a", encoding="utf-8") as file:
        for result in functions[name](**arguments):
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
