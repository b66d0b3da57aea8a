"""Stage I: one linear filter per window size, non-maximum suppression, and top-k per size."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.ops.platform import map_rows, materialize, run_while_loop

_TAPS_PER_STEP = 64  # XLA's CPU code is ten times slower when many more are fused
_POSITION_BITS = 5  # per axis; enough to distinguish any two cells within the maximum radius
_MIN_KEY = np.int32(np.iinfo(np.int32).min)
_SUPPRESSED, _UNDECIDED, _SELECTED = np.arange(3, dtype=np.int8)  # a cell's status in NMS


class Kernels(NamedTuple):
    """Integer-valued filters for `compute_responses`, repeated for each column of the mosaic."""

    taps: Float[Array, "segments levels channels k k columns"]
    scale: Float[Array, "sizes"]  # dequantizes a response


def make_segment_masks(kernel_size: int, segment_count: int) -> Bool[np.ndarray, "segments k k"]:
    """Returns masks of the entire filter, of its top and bottom halves, or of its quadrants."""
    half = np.arange(kernel_size) >= kernel_size // 2
    segment = {1: np.array(0), 2: half[:, None], 4: 2 * half[:, None] + half[None]}[segment_count]
    segment = np.broadcast_to(segment, (kernel_size, kernel_size))
    return segment == np.arange(segment_count)[:, None, None]


def quantize_filters(filters: Float[np.ndarray, "sizes channels k k"], layout: Layout) -> Kernels:
    """Rounds `filters` so that every response is an integer that float32 represents exactly."""
    max_l1_norm = 2**24 / 255 - filters[0].size
    scale = np.maximum(np.abs(filters).sum(axis=(1, 2, 3)), 1e-20) / max_l1_norm
    quantized = np.round(filters / scale[:, None, None, None]).astype(np.float32)
    size_indices = np.zeros((len(layout.sides),) * 2, int)
    size_indices[tuple(layout.sizes.T)] = np.arange(len(layout.sizes))
    levels = np.arange(len(layout.sides))
    width_levels = layout.response_columns[levels % layout.group_count, 0]
    column_filters = quantized[size_indices[levels[:, None], width_levels]]
    masks = make_segment_masks(layout.kernel_size, layout.settings.segments)
    taps = np.moveaxis(column_filters, 1, -1) * masks[:, None, None, :, :, None]
    return Kernels(jax.device_put(taps), jax.device_put(scale.astype(np.float32)))


def compute_responses(
    mosaic: Float[Array, "channels rows columns"], kernels: Kernels, layout: Layout
) -> Float[Array, "segments response_rows response_columns"]:
    """Returns each segment's response to every window, in units of `kernels.scale`."""
    kernel_size = layout.kernel_size
    height = layout.band_rows
    width = kernels.taps.shape[-1]
    chunk_rows = max(
        row_count
        for row_count in range(1, kernel_size + 1)
        if kernel_size % row_count == 0 and row_count * kernel_size <= _TAPS_PER_STEP
    )
    chunk_count = kernel_size // chunk_rows

    def correlate_band(band: Array) -> Array:
        segment, level, top = band

        def add_taps(step: Array, total: Array) -> Array:
            channel = step // chunk_count
            row = step % chunk_count * chunk_rows
            inputs = jax.lax.dynamic_slice(
                mosaic, (channel, top + row, 0), (1, height + chunk_rows - 1, mosaic.shape[2])
            )[0]
            taps = jax.lax.dynamic_slice(
                kernels.taps,
                (segment, level, channel, row, 0, 0),
                (1, 1, 1, chunk_rows, kernel_size, width),
            )[0, 0, 0]
            for y, x in itertools.product(range(chunk_rows), range(kernel_size)):
                total += taps[y, x][None] * inputs[y : y + height, x : x + width]
            return total

        return jax.lax.fori_loop(0, len(mosaic) * chunk_count, add_taps, jnp.zeros((height, width)))

    segment_count = len(kernels.taps)
    locations = list(zip(layout.response_rows[0, ::height], layout.band_starts, strict=True))
    bands = [(segment, *location) for segment in range(segment_count) for location in locations]
    return map_rows(correlate_band, jnp.array(bands, jnp.int32)).reshape(segment_count, -1, width)


def _apply_max_filter(flat_grid: Array, radius: int, width: int) -> Array:
    """Filters a row-major grid. The result is `radius * (width + 1)` shorter at both ends."""

    def filter_axis(values: Array, stride: int) -> Array:
        length = len(values) - 2 * radius * stride
        starts = stride * np.arange(2 * radius + 1)
        return functools.reduce(jnp.maximum, [values[start : start + length] for start in starts])

    return filter_axis(materialize(filter_axis(flat_grid, 1)), width)


def grid_nms(keys: Int[Array, "h w"], radius: int, round_count: int | None) -> Int[Array, "h w"]:
    """Greedy NMS on a grid: selects the maximum, suppresses cells within `radius`, and repeats.

    A cell that exceeds every undecided neighbor is one that the greedy order would select, so each
    round selects all of those in parallel. With `round_count=None` this equals the sequential
    result; otherwise it omits only cells that depend on a long chain of higher ones. Keys within
    `2 * radius` must differ. Unselected and ineligible cells hold the minimum int32. The last
    `radius` columns must be ineligible: the grid is flattened, which is several times faster on a
    CPU.
    """
    width = keys.shape[1]
    halo = radius * (width + 1)
    flat_keys = jnp.pad(materialize(keys).ravel(), 2 * halo, constant_values=_MIN_KEY)
    with_halo = np.s_[halo : keys.size + 3 * halo]
    interior = np.s_[2 * halo : keys.size + 2 * halo]

    def run_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        status, round_index = state
        undecided_keys = jnp.where(status == _UNDECIDED, flat_keys, _MIN_KEY)
        local_maxima = _apply_max_filter(undecided_keys, radius, width)
        is_peak = (local_maxima == flat_keys[with_halo]) & (status[with_halo] == _UNDECIDED)
        peaks = materialize(jnp.where(is_peak, _SELECTED, _SUPPRESSED))
        is_decided = _apply_max_filter(peaks, radius, width) == _SELECTED
        status = jnp.where(is_decided, peaks[halo : keys.size + halo], status[interior])
        return jnp.pad(materialize(status), 2 * halo), round_index + 1

    def should_continue(state: tuple[Array, Array]) -> Array:
        status, round_index = state
        return (status == _UNDECIDED).any() if round_count is None else round_index < round_count

    initial_state = jnp.where(flat_keys > _MIN_KEY, _UNDECIDED, _SUPPRESSED), jnp.int32(0)
    status = run_while_loop("grid_nms", should_continue, run_round, initial_state)[0]
    return jnp.where(status == _SELECTED, flat_keys, _MIN_KEY)[interior].reshape(keys.shape)


class Windows(NamedTuple):
    """The windows that pass stage I. `size_index` is the same for every image."""

    size_index: Int[np.ndarray, "n"]
    position: Int[Array, "n 2"]
    valid: Bool[Array, "n"]


def _bucket_sizes(layout: Layout) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns buckets of sizes of similar area, with their blocks' flat indices padded with -1."""
    block_size = layout.nms_radius + 1
    stride = layout.response_columns.shape[2] // block_size
    blocks_by_bucket: dict[int, dict[int, np.ndarray]] = {}
    for size_index, levels in enumerate(layout.sizes):
        top, left = layout.response_origins[size_index] // block_size
        rows, columns = (
            np.arange(-(-count // block_size)) for count in layout.position_counts[levels]
        )
        indices = ((top + rows[:, None]) * stride + left + columns).ravel()
        log_ratio = np.ceil(np.log(indices.size / layout.max_windows_per_size) / np.log(4))
        blocks_by_bucket.setdefault(max(int(log_ratio), 0), {})[size_index] = indices
    buckets = []
    for bucket, blocks_by_size in sorted(blocks_by_bucket.items()):
        size_indices = np.array(list(blocks_by_size))
        blocks = list(blocks_by_size.values())
        lengths = [len(row) for row in blocks]
        if bucket == 0:  # these sizes keep every block, so each block is a separate row
            buckets.append((np.repeat(size_indices, lengths), np.concatenate(blocks)[:, None]))
        else:
            padded = [
                np.pad(row, (0, max(lengths) - len(row)), constant_values=-1) for row in blocks
            ]
            buckets.append((size_indices, np.stack(padded)))
    return buckets


def select_windows(response: Float[Array, "h w"], size: Int[Array, "2"], layout: Layout) -> Windows:
    """Returns up to `windows_per_size` (d1) windows of each size, after NMS."""
    block_size = layout.nms_radius + 1
    period = 2**_POSITION_BITS
    height, width = response.shape
    # A key is the response's high bits, then the position, which breaks ties and is decoded below.
    position_code = (np.arange(height) % period * period)[:, None] + np.arange(width) % period
    keys = (response.astype(jnp.int32) >> 4 << 2 * _POSITION_BITS) + position_code.astype(np.int32)
    is_eligible = layout.make_mask(
        layout.count_positions(size), layout.response_rows, layout.response_columns
    )
    keys = jnp.where(is_eligible, keys, _MIN_KEY)
    keys = grid_nms(keys, layout.nms_radius, layout.settings.nms_rounds)

    # Selected cells are more than `nms_radius` apart, so a block contains at most one.
    block_shape = block_size, block_size
    blocks = jax.lax.reduce_window(keys, _MIN_KEY, jax.lax.max, block_shape, block_shape, "VALID")
    blocks = jnp.append(blocks.ravel(), _MIN_KEY)
    size_indices = []
    block_indices = []
    for bucket_sizes, padded_table in _bucket_sizes(layout):
        table: Array | np.ndarray = (padded_table % blocks.size).astype(np.int32)
        if table.shape[1] > layout.max_windows_per_size:
            order = jax.lax.top_k(blocks[table].astype(jnp.float32), layout.max_windows_per_size)[1]
            table = jnp.take_along_axis(table, order, axis=1)
        size_indices.append(np.repeat(bucket_sizes, table.shape[1]))
        block_indices.append(table.ravel())
    size_index = np.concatenate(size_indices)
    block_index = jnp.concatenate(block_indices)
    key = blocks[block_index]
    corner = jnp.stack(jnp.divmod(block_index, width // block_size), axis=1) * block_size
    remainder = jnp.stack([key >> _POSITION_BITS, key], axis=1)
    position = corner + (remainder - corner) % period - layout.response_origins[size_index]
    return Windows(size_index, position, key > _MIN_KEY)
