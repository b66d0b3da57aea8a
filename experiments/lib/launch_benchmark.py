"""Compiles a method for an H100 on any machine, and counts its kernel launches."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lib import hlo_launches, latency, loop_counters
from proposal_jax.core.model import Model
from proposal_jax.data.images import ImageLike
from proposal_jax.errors import InputError, format_error
from proposal_jax.ops.platform import assume_accelerator
from proposal_jax.utils.markdown import Row

# The H100 SXM, in the fields of XLA's `GpuDeviceInfoProto`.
_H100_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    **{
        f"thread_dim_limit_{axis}": limit
        for axis, limit in zip("xyz", (2**10, 2**10, 64), strict=True)
    },
    **{
        f"block_dim_limit_{axis}": 2**bits - 1
        for axis, bits in zip("xyz", (31, 16, 16), strict=True)
    },
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
}
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}  # autotuning runs kernels


class LaunchReport(NamedTuple):
    """A method's totals, and one row for each name of its data-dependent loops."""

    summary: Row
    loops: list[Row]


def describe_h100() -> Any:
    """Returns a device that can be compiled for, but not run on.

    Raises:
        InputError: if JAX's CUDA plugin is not installed.
    """
    properties = " ".join(f"{name}: {value}" for name, value in _H100_PROPERTIES.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {properties} }}'
    )
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=config
        )
    except RuntimeError as error:
        raise InputError(
            f'compiling for a GPU needs pip install "jax[cuda13]": {format_error(error)}'
        ) from error
    return topology.devices[0]


def measure_launches(
    model: Model, images: Sequence[ImageLike], batch_size: int, device: Any
) -> LaunchReport:
    """Counts the launches of `model.apply` on `device`, with the loop iterations of `images`."""
    with assume_accelerator():
        arguments = model.params, *latency.build_batch(model, images, batch_size)
    sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
    types = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, jax.typeof(array).dtype, sharding=sharding),
        arguments,
    )
    start = time.process_time()
    with loop_counters.number_loops():
        compiled = jax.jit(model.apply).lower(*types).compile(_COMPILER_OPTIONS)
    compile_seconds = time.process_time() - start
    iteration_counts = loop_counters.count_iterations(model.apply, *arguments)
    counts = hlo_launches.count_launches(compiled.as_text() or "", iteration_counts)
    memory = compiled.memory_analysis()
    summary = {
        "launches": counts.by_loop.total(),
        "outside data-dependent loops": counts.by_loop[None],
        "compilation, CPU s": compile_seconds,
        "temporary memory, MB": memory and round(memory.temp_size_in_bytes / 1e6),
    }
    loops: list[Row] = [
        {"loop": name, "iterations": count, "launches": counts.by_loop[name]}
        for name, count in counts.iterations.items()
    ]
    return LaunchReport(summary, loops)
