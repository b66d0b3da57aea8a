"""The one module that chooses between a CPU's primitives and block sizes and an accelerator's.

The forms of a primitive differ only by rounding. A CPU is fastest in cache-sized chunks, with
reductions that LLVM can vectorize. An accelerator is fastest with few, large, plain operations.
The choice is made while tracing, so a wrong one costs only time.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

# For every product: accelerators otherwise multiply in fewer bits, and disagree with a CPU.
PRECISION = jax.lax.Precision.HIGHEST

SIMD_LANES = 16
_PREFIX_SUM_WIDTH = 64
_MAX_SLICE_COUNT = 16
_assumed_cpu = jax.make_user_context(default_value=None)  # part of the key of JAX's trace caches


class BlockSizes(NamedTuple):
    """The rows that one sequential step processes."""

    nms: int
    box_head: int
    edge_score: int
    box_matching: int
    histograms: int
    summed_rows: int
    roi_align: int
    mask_head: int


_CPU_BLOCK_SIZES = BlockSizes(
    nms=1,
    box_head=128,
    edge_score=64,
    box_matching=64,
    histograms=16,
    summed_rows=8,
    roi_align=32,
    mask_head=16,
)
_ACCELERATOR_BLOCK_SIZES = BlockSizes(
    nms=512,
    box_head=2048,
    edge_score=32_768,
    box_matching=8192,
    histograms=16_384,
    summed_rows=40,
    roi_align=256,
    mask_head=256,
)


def is_cpu() -> bool:
    """Returns whether the code being traced is meant for a CPU."""
    if _assumed_cpu.value is not None:
        return _assumed_cpu.value
    # Either a device, or a platform's name.
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def assume_accelerator() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which tracing gives an accelerator's program, on any machine."""
    return _assumed_cpu(False)


def assume_platform() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `map_batch` traces only the program of the current platform."""
    return _assumed_cpu(is_cpu())


def get_block_sizes() -> BlockSizes:
    """Returns the block sizes of the current platform."""
    return _CPU_BLOCK_SIZES if is_cpu() else _ACCELERATOR_BLOCK_SIZES


def map_rows[Tree](function: Callable[..., Tree], *batch: Any) -> Tree:
    """Like `vmap`, but sequential on a CPU, where that is faster and needs constant memory."""
    if len(jax.tree.leaves(batch)[0]) == 1:  # batched loops would be slower to compile and to run
        result = function(*jax.tree.map(lambda leaf: leaf[0], batch))
        return jax.tree.map(lambda leaf: leaf[None], result)
    if is_cpu():
        return jax.lax.map(lambda row: function(*row), batch)
    return jax.vmap(function)(*batch)


def map_batch[Tree](function: Callable[..., Tree], *batch: Any) -> Tree:
    """`map_rows` over images. Unless a platform is assumed, it traces the program of each."""

    def map_on_platform(for_cpu: bool, *batch: Any) -> Tree:
        with _assumed_cpu(for_cpu):
            return map_rows(function, *batch)

    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(batch))
    if _assumed_cpu.value is not None or not is_traced:
        return map_on_platform(is_cpu(), *batch)
    return jax.lax.platform_dependent(
        *batch,
        cpu=functools.partial(map_on_platform, True),
        default=functools.partial(map_on_platform, False),
    )


def _split_into_chunks(rows: Shaped[Array, "n k"], chunk_size: int) -> Shaped[Array, "_ chunk k"]:
    padded = jnp.pad(rows, ((0, -len(rows) % chunk_size), (0, 0)))
    return padded.reshape(-1, chunk_size, rows.shape[1])


def map_chunks[Tree](
    function: Callable[[Array], Tree], rows: Shaped[Array, "n k"], chunk_size: int
) -> Tree:
    """Returns `function(rows)`, evaluated `chunk_size` rows at a time to bound its temporaries."""
    if len(rows) <= chunk_size:
        return function(rows)
    results = jax.lax.map(function, _split_into_chunks(rows, chunk_size))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(rows)], results)


def update_selected[State](
    update: Callable[[State, Int[Array, "k"]], State],
    state: State,
    is_selected: Bool[Array, "n"],
    chunk_size: int,
) -> State:
    """Applies `update(state, indices)` to the selected indices, in chunks padded with n.

    With small chunks, the time follows the number of selected indices.
    """
    count = len(is_selected)
    if count <= chunk_size:
        return update(state, jnp.where(is_selected, jnp.arange(count), count))
    indices, selected_count = compact_indices(is_selected, count + chunk_size)

    def update_chunk(carry: tuple[Array, State]) -> tuple[Array, State]:
        start, state = carry
        chunk = jax.lax.dynamic_slice_in_dim(
            indices, start, chunk_size, allow_negative_indices=False
        )
        return start + chunk_size, update(state, chunk)

    return run_while_loop(
        "update_selected",
        lambda carry: carry[0] < selected_count,
        update_chunk,
        (jnp.int32(0), state),
    )[1]


def run_while_loop[State](
    name: str, condition: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, with a `name` under which profiles and benchmarks report it.

    Under `vmap`, `body` runs on every element until all have finished, so further iterations must
    not change a finished element's result. Masking them would copy the state in every iteration.
    """
    with jax.named_scope(name):
        return jax.lax.while_loop(lambda state: _reduce_over_vmap(condition(state)), body, state)


def run_last_valid[Tree](
    is_valid: Bool[Array, "n"], branches: Sequence[Callable[[], Tree]]
) -> Tree:
    """Runs the last branch that `is_valid` allows. Every earlier one must give the same result.

    Under `vmap` it runs only one branch, which is valid for every element.
    """
    is_excluded = jnp.stack([_reduce_over_vmap(~flag) for flag in is_valid])
    return jax.lax.switch((~is_excluded).sum(dtype=jnp.int32) - 1, branches)


@jax.custom_batching.custom_vmap
def _reduce_over_vmap(is_running: Bool[Array, ""]) -> Bool[Array, ""]:
    return is_running


@_reduce_over_vmap.def_vmap
def _reduce_batch_axis(size: int, is_batched: list[bool], is_running: Array) -> tuple[Array, bool]:
    return _reduce_over_vmap(is_running.any()), False


def materialize[Tree](arrays: Tree) -> Tree:
    """Returns `arrays` unchanged, but written to memory before anything reads them.

    On a CPU, XLA otherwise computes a value again inside every gather, slice or broadcast that
    reads it.
    """
    return jax.lax.optimization_barrier(arrays) if is_cpu() else arrays


def compute_power(base: Float[Array, "*n"], exponent: float) -> Float[Array, "*n"]:
    """Returns `base ** exponent` by exp and log, since XLA does not vectorize `pow` on a CPU."""
    return jnp.exp(exponent * jnp.log(base))


def _fold_rows(values: Shaped[Array, "n k"], combine: Callable[[Array, Array], Array]) -> Array:
    """On a CPU, combining slices first is several times faster than one long reduction."""
    if not is_cpu():
        return values
    slice_count = values.shape[1] // math.gcd(values.shape[1], SIMD_LANES)
    if slice_count >= _MAX_SLICE_COUNT:
        slice_count = math.gcd(slice_count, _MAX_SLICE_COUNT // 2)
    return materialize(functools.reduce(combine, jnp.split(values, slice_count, axis=1)))


def sum_rows(values: Int[Array, "n k"]) -> Int[Array, "n"]:
    """Returns each row's sum in int32. A sum of any 16 values in a row must fit their dtype."""
    return _fold_rows(values, jnp.add).sum(axis=1, dtype=jnp.int32)


def min_rows(values: Int[Array, "n k"]) -> Int[Array, "n"]:
    """Returns each row's minimum."""
    return _fold_rows(values, jnp.minimum).min(axis=1)


def sum_over_rows(function: Callable[[Array], Array], rows: Shaped[Array, "n k"]) -> Array:
    """Returns the sum of `function(row)`, which must be zero for a row of zeros."""
    result = jax.eval_shape(function, rows[0])

    def add_chunk(total: Array, chunk: Array) -> tuple[Array, None]:
        if is_cpu():  # one fused loop, with no temporary
            return functools.reduce(jnp.add, map(function, chunk), total), None
        return total + jax.vmap(function)(chunk).sum(axis=0, dtype=total.dtype), None

    chunks = materialize(_split_into_chunks(rows, get_block_sizes().summed_rows))
    return jax.lax.scan(add_chunk, jnp.zeros(result.shape, result.dtype), chunks)[0]


def compute_prefix_sums(counts: Shaped[Array, "*b n"]) -> Int[Array, "*b n"]:
    """Returns the cumulative sums of rows of non-negative integers, whose totals are below 2^24."""

    def accumulate(values: Array) -> Array:
        """Products with a triangular matrix are exact, and three times faster than `cumsum`."""
        row_count, length = values.shape
        width = min(length, _PREFIX_SUM_WIDTH)
        blocks = jnp.pad(values, ((0, 0), (0, -length % width))).reshape(-1, width)
        sums = jnp.matmul(blocks, np.tri(width, dtype=np.float32).T, precision=PRECISION)
        sums = sums.reshape(row_count, -1, width)
        if length > width:
            totals = sums[:, :, -1]
            sums += (accumulate(totals) - totals)[:, :, None]
        return sums.reshape(row_count, -1)[:, :length]

    if not is_cpu():
        return jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
    rows = counts.reshape(-1, counts.shape[-1]).astype(jnp.float32)
    return materialize(accumulate(rows).astype(jnp.int32)).reshape(counts.shape)


def compact_indices(mask: Bool[Array, "n"], capacity: int) -> tuple[Int[Array, "capacity"], Array]:
    """Returns the first `capacity` true indices, padded with n, and the number of true values."""
    ranks = compute_prefix_sums(mask)
    indices = jnp.full(capacity, len(mask), jnp.int32)
    indices = indices.at[jnp.where(mask, ranks - 1, capacity)].set(
        jnp.arange(len(mask), dtype=jnp.int32), mode="drop", wrap_negative_indices=False
    )
    return indices, ranks[-1]


def sum_padded_grid(grid: Float[Array, "h w c"]) -> Float[Array, "c"]:
    """Sums over both spatial axes. On a CPU, trailing zeros cannot change the rounding."""
    if not is_cpu():
        return grid.sum(axis=(0, 1))
    for _ in range(2):
        zeros = jnp.zeros(grid.shape[1:], grid.dtype)
        grid = jax.lax.scan(lambda total, row: (total + row, None), zeros, grid)[0]
    return grid


def convolve_depthwise(
    features: Float[Array, "h w c"], kernel: Float[Array, "k k 1 c"], stride: int
) -> Float[Array, "y x c"]:
    """Convolves each channel with its own kernel, after zero padding by `k // 2`."""
    height, width, channels = features.shape
    padding = [(len(kernel) // 2,) * 2] * 2
    if not is_cpu():
        return jax.lax.conv_general_dilated(
            features[None],
            kernel,
            (stride, stride),
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=channels,
            precision=PRECISION,
        )[0]
    # Shifted products are 40 times faster than XLA's grouped convolution.
    padded = jnp.pad(features, (*padding, (0, 0)))
    taps = kernel[:, :, 0]
    products = (
        jax.lax.mul(
            jax.lax.slice(
                padded, (y, x, 0), (y + height, x + width, channels), (stride, stride, 1)
            ),
            jax.lax.slice(taps, (y, x, 0), (y + 1, x + 1, channels)),
        )
        for y, x in np.ndindex(kernel.shape[:2])
    )
    return functools.reduce(jax.lax.add, products)


def find_top_k(values: Float[Array, "n"], count: int) -> tuple[Array, Array]:
    """`lax.top_k` of values that are not NaN: ties go to the lowest index."""
    if count > 1 or not is_cpu():
        top_values, top_indices = jax.lax.top_k(values, count)
        return top_values, top_indices
    # Unlike `top_k` and `argmax`, a maximum across rows is vectorized inside a loop.
    rows = jnp.pad(values, (0, -len(values) % SIMD_LANES), constant_values=-jnp.inf)
    rows = rows.reshape(SIMD_LANES, -1)
    column_maxima = materialize(functools.reduce(_select_larger, rows))
    maximum = column_maxima.max()
    indices = jnp.where(rows == maximum, jnp.arange(rows.size).reshape(rows.shape), rows.size)
    return maximum[None], materialize(functools.reduce(jnp.minimum, indices)).min()[None]


def _select_larger(a: Array, b: Array) -> Array:
    return jnp.where(a > b, a, b)
