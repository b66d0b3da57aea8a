"""Timing functions that the benchmarks share."""

import functools
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from PIL import Image

from proposal_jax.data.images import read_image
from proposal_jax.utils.parallel import get_core_count

IMAGE_SIZES = {"128x96": (128, 96), "500x375": (500, 375), "12 MP": (4000, 3000)}
MIN_TOTAL_SECONDS = 1.0
PROCESS_RUN_COUNT = 5


def describe_hardware() -> str:
    """Returns the default device, the CPU core count and the JAX version."""
    device = jax.devices()[0].device_kind
    return f"{device}, {get_core_count()} {platform.machine()} cores; jax {jax.__version__}"


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Returns the peak resident memory in `usage`, or by default that of this process."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Returns the duration of one call, including its asynchronous work on a device."""
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def measure_warm_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Returns the median duration of calls that total at least `MIN_TOTAL_SECONDS`.

    One untimed call comes first, since it may compile.
    """
    measure_seconds(function, *arguments)
    durations = [measure_seconds(function, *arguments)]
    while sum(durations) < MIN_TOTAL_SECONDS:
        durations.append(measure_seconds(function, *arguments))
    return statistics.median(durations)


def measure_ms_by_image_size(
    function: Callable[[Path], object], image_path: Path
) -> dict[str, float]:
    """Returns the warm milliseconds of `function` on a JPEG copy at each of `IMAGE_SIZES`."""
    row = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, size in IMAGE_SIZES.items():
            resized_path = Path(directory, "image.jpg")
            Image.fromarray(read_image(image_path)).resize(size).save(resized_path, quality=90)
            row[f"{name}, ms"] = 1000 * measure_warm_seconds(function, resized_path)
    return row


def measure_command_seconds(*arguments: object) -> dict[str, float]:
    """Returns the wall time of `proposal-jax`, with an empty and a filled compilation cache."""
    command = [sys.executable, "-m", "proposal_jax", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache_directory:
        run_command = functools.partial(
            _run_process, command, JAX_COMPILATION_CACHE_DIR=cache_directory
        )
        cold_seconds = measure_seconds(run_command)
        cached_seconds = _measure_process_seconds(run_command)
    return {"command, cold, s": cold_seconds, "command, cached, s": cached_seconds}


def measure_jax_startup_seconds() -> float:
    """Returns the wall time of a process that only imports JAX and starts its backend."""
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    return _measure_process_seconds(functools.partial(_run_process, command))


def _measure_process_seconds(run_process: Callable[[], None]) -> float:
    return statistics.median(measure_seconds(run_process) for _ in range(PROCESS_RUN_COUNT))


def _run_process(command: Sequence[str], **variables: str) -> None:
    # This process has already allocated most of any accelerator's memory.
    environment = os.environ | variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
