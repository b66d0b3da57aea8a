"""Times proposal methods on the same files: this library's, OpenCV's, and an image-blind prior."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from lib import SCRIPTS_DIRECTORY
from proposal_jax.core.model import Model
from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import InputError
from proposal_jax.inference.api import propose_many
from proposal_jax.inference.maps import contour_and_symmetry, thin
from proposal_jax.inference.runner import get_default_batch_size, pad_views
from proposal_jax.inference.tiling import split_image
from proposal_jax.registry import NetworkLike
from proposal_jax.utils import files, parallel

# EdgeBoxes' thresholds assume stronger edges than the contour network outputs. This gain and
# exponent were tuned on VOC2007 val.
_CONTOUR_GAIN = 4
_CONTOUR_EXPONENT = 1.4
_PEER_SCRIPT = SCRIPTS_DIRECTORY / "opencv_peer.py"


class BenchmarkResult(NamedTuple):
    """Each image's boxes, the total warm time on all cores, and OpenCV's version if it ran."""

    boxes: list[np.ndarray]
    seconds: float
    version: str = ""


class PeerJob(NamedTuple):
    """A run of `opencv_peer.py` under the interpreter `python`."""

    python: str
    peer: str
    max_proposals: int
    bing_model: str | None = None


def compile_model(model: Model, paths: Sequence[Path], batch_size: int | None) -> None:
    """Runs `propose_many` on one batch of each padded shape among `paths`."""
    paths_by_shape = {
        pad_views(model, split_image(model, path)[:1], 1).images.shape: path for path in paths
    }
    for path in paths_by_shape.values():
        list(
            propose_many(
                [path] * (batch_size or get_default_batch_size(model)), model, batch_size=batch_size
            )
        )


def run_model(model: Model, batch_size: int | None, paths: Sequence[Path]) -> BenchmarkResult:
    """Times `propose_many` on `paths`. Call `compile_model` first."""
    start = time.perf_counter()
    boxes = [proposals.boxes for proposals in propose_many(paths, model, batch_size=batch_size)]
    return BenchmarkResult(boxes, time.perf_counter() - start)


def run_prior(
    training_images: Sequence[Annotation], max_proposals: int, paths: Sequence[Path]
) -> BenchmarkResult:
    """Proposes one random sample of ground-truth boxes for every image, scaled to its size."""

    def read_box_scale(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            return np.tile(image.size, 2)

    normalized_boxes = np.concatenate(
        [image.boxes / read_box_scale(image.path) for image in training_images]
    )
    sampled_boxes = np.random.default_rng(0).permutation(normalized_boxes)[:max_proposals]
    start = time.perf_counter()
    boxes = [sampled_boxes * read_box_scale(path) for path in paths]
    return BenchmarkResult(boxes, time.perf_counter() - start)


def _run_peer_process(job: PeerJob, *arguments: str | Path) -> str:
    process = subprocess.run([job.python, _PEER_SCRIPT, *arguments], capture_output=True, text=True)
    if process.returncode:
        cause = (process.stderr.strip() or f"exit status {process.returncode}").splitlines()[-1]
        raise InputError(f"{job.python}: cannot run {job.peer}: {cause}")
    return process.stdout


def fingerprint_interpreter(job: PeerJob) -> int:
    """Returns a checksum of the executable `job.python` and of the versions that it reports."""
    versions = _run_peer_process(job, "--version")
    executable_checksum = files.compute_path_checksum(shutil.which(job.python) or job.python)
    return files.compute_json_checksum([versions, executable_checksum])


def run_opencv(job: PeerJob, paths: Sequence[Path]) -> BenchmarkResult:
    """Runs one single-threaded process per core. The time assumes perfect load balancing."""

    def run_shard(shard_paths: np.ndarray) -> BenchmarkResult:
        with tempfile.TemporaryDirectory() as directory:
            request_path = Path(directory, "job.json")
            result_path = Path(directory, "result.npz")
            request = job._asdict() | {"paths": shard_paths.tolist()}
            request_path.write_text(json.dumps(request), encoding="utf-8")
            _run_peer_process(job, request_path, result_path)
            with np.load(result_path) as result:
                offsets = np.cumsum(result["counts"])[:-1]
                boxes = np.split(result["boxes"].astype(np.float32), offsets)
                return BenchmarkResult(boxes, float(result["seconds"]), str(result["version"]))

    process_count = min(parallel.get_core_count(), len(paths))
    shards = np.array_split(list(map(str, paths)), process_count)
    results = list(parallel.map_in_parallel(run_shard, shards, process_count))
    seconds = sum(result.seconds for result in results) / parallel.get_core_count()
    boxes = [image_boxes for result in results for image_boxes in result.boxes]
    return BenchmarkResult(boxes, seconds, results[0].version)


def run_edge_boxes(job: PeerJob, network: NetworkLike, paths: Sequence[Path]) -> BenchmarkResult:
    """Runs EdgeBoxes on the thinned contours of `network`, since OpenCV ships no edge model.

    The result includes the median time of edge detection, which excludes compilation.
    """
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        edge_paths = [Path(directory, f"{index}.npz") for index in range(len(paths))]
        for image_path, edge_path in zip(paths, edge_paths, strict=True):
            start = time.perf_counter()
            contour = contour_and_symmetry(image_path, network).contour
            strength, normal = thin(_CONTOUR_GAIN * contour**_CONTOUR_EXPONENT)
            durations.append(time.perf_counter() - start)
            np.savez_compressed(
                edge_path, strength=strength, normal=np.where(strength > 0, normal, 0)
            )
        result = run_opencv(job, edge_paths)
    return result._replace(seconds=result.seconds + len(paths) * float(np.median(durations)))
