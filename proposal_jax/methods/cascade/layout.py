"""The position of each window size in the mosaic.

A window is `filter_size` cells wide in a suitably resized image. All resized images are tiled into
one array, so each step of stage I is one operation for any number of sizes: there is a strip of
rows for each window height, divided into a tile for each width paired with it. The responses form
a second mosaic with the same columns, whose rows are grouped in bands of one height each.
"""

import numpy as np
from jaxtyping import Array

from proposal_jax.errors import InputError
from proposal_jax.methods.cascade import quantization
from proposal_jax.methods.cascade.settings import REFERENCE_SIDE, CascadeSettings
from proposal_jax.ops.boxes import AnyArray, get_array_namespace

_BAND_ROWS = 8
_FIXED_POINT_SCALE = 2**18
_MAX_MOSAIC_SIDE = 3000


def _round_up[Value: (int, np.ndarray)](value: Value, multiple: int) -> Value:
    return -(-value // multiple) * multiple


def _compute_starts(lengths: np.ndarray) -> np.ndarray:
    return (np.cumsum(lengths) - lengths).astype(np.int32)


def _locate_indices(levels: np.ndarray, starts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `[2, n]`: the level of the tile that contains each index, and the offset in it."""
    tile = np.maximum(np.searchsorted(starts, indices, side="right") - 1, 0)
    return np.stack([levels[tile], indices - starts[tile]]).astype(np.int32)


class Layout:
    """Static tables for one choice of settings. Pairs are ordered (rows, columns).

    Attributes:
        sides: `[levels]` window sides in reference pixels, ascending.
        sizes: `[K, 2]` the height and width level of each size.
        kernel_size: the side of a filter, margin included.
        nms_radius: the suppression radius, in cells.
        band_rows: the number of response rows in a band.
        group_count: the number of distinct sets of widths, which alternate between heights.
        max_windows_per_size: d1, the maximum number of candidates of one size.
        position_counts: `[levels]` the maximum number of window positions along one axis.
        rows, columns: `[2, n]` and `[groups, 2, n]`, the level and the cell of each mosaic row and
            column, with one more at both ends for the gradient. Cell 0 is the image's first.
        response_rows, response_columns: likewise, the level and window position of each response.
        band_starts: `[bands]` the first mosaic row that each band of responses reads.
        origins, response_origins: `[K, 2]` each size's first window in the two mosaics.
    """

    def __init__(self, settings: CascadeSettings) -> None:
        self.settings = settings
        filter_size = settings.filter_size
        margin = settings.margin
        compute_sides = (
            quantization.compute_anchored_sides
            if settings.stretch
            else quantization.compute_power_sides
        )
        self.sides = compute_sides(settings.eta, settings.min_side, REFERENCE_SIDE)
        self.kernel_size = filter_size + 2 * margin
        self.nms_radius = int(settings.nms_radius * filter_size)
        block_size = self.nms_radius + 1
        self.band_rows = _round_up(_BAND_ROWS, block_size)

        levels = np.arange(len(self.sides))
        groups = quantization.list_width_levels(len(levels), settings.staggered)
        self.group_count = len(groups)
        self.sizes = np.array(
            [(height, width) for height in levels for width in groups[height % self.group_count]],
            np.int32,
        )
        max_lengths = self._count_cells(np.full(2, REFERENCE_SIDE, np.float32))[0]
        self.position_counts = max_lengths - filter_size + 1
        default_window_count = 150 if len(self.sizes) <= 36 else 50
        self.max_windows_per_size = settings.windows_per_size or default_window_count
        if max_lengths.sum() > _MAX_MOSAIC_SIDE:
            raise InputError(
                f"min_side={settings.min_side:g}, eta={settings.eta:g} and "
                f"filter_size={filter_size} need a mosaic {max_lengths.sum()} cells wide, but the "
                f"limit is {_MAX_MOSAIC_SIDE}; raise min_side, or lower eta or filter_size"
            )

        # Tiles are spaced so that no gradient, filter or suppression window covers two of them.
        leading_cells = max(margin, 1)  # in a tile, before the image's first cell
        response_lengths = self.position_counts + self.nms_radius
        tile_lengths = np.maximum(max_lengths + 2 * leading_cells, response_lengths)
        tile_widths = [_round_up(tile_lengths[group], block_size) for group in groups]
        column_starts = [_compute_starts(widths) for widths in tile_widths]
        width = _round_up(max(int(widths.sum()) for widths in tile_widths), block_size)
        row_starts = _compute_starts(tile_lengths)
        response_heights = _round_up(response_lengths, self.band_rows)
        response_starts = _compute_starts(response_heights)

        column_tiles = list(zip(groups, column_starts, strict=True))
        self.response_rows = _locate_indices(
            levels, response_starts, np.arange(response_heights.sum())
        )
        self.response_columns = np.stack(
            [_locate_indices(*tiles, np.arange(width)) for tiles in column_tiles]
        )
        band_levels, band_offsets = self.response_rows[:, :: self.band_rows]
        self.band_starts = row_starts[band_levels] + band_offsets

        def locate_cells(tile_levels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
            indices = np.arange(-1, length + self.kernel_size)
            locations = _locate_indices(tile_levels, starts + margin - leading_cells, indices)
            return locations - np.array([[0], [leading_cells]], np.int32)

        self.rows = locate_cells(levels, row_starts, int(self.band_starts[-1]) + self.band_rows)
        self.columns = np.stack([locate_cells(*tiles, width) for tiles in column_tiles])
        lefts = np.concatenate([column_starts[level % self.group_count] for level in levels])
        self.origins = np.column_stack([row_starts[self.sizes[:, 0]], lefts])
        self.response_origins = np.column_stack([response_starts[self.sizes[:, 0]], lefts])

    def _count_cells(self, extent: AnyArray) -> AnyArray:
        xp = get_array_namespace(extent)
        filter_size = self.settings.filter_size
        scale = (filter_size / self.sides).astype(np.float32)
        return xp.maximum(xp.round(extent[:, None] * scale[None, :]), filter_size).astype(np.int32)

    def compute_lengths(self, size: AnyArray) -> AnyArray | np.ndarray:
        """Returns `[2, levels]`: the height and width in cells of an image of `size`, per level.

        A window larger than the image is clamped to it. With `stretch` the result is a constant.
        """
        if self.settings.stretch:
            return self._count_cells(np.full(2, REFERENCE_SIDE, np.float32))
        xp = get_array_namespace(size)
        size = size.astype(np.float32)
        extent = size * (REFERENCE_SIDE / xp.maximum(size.max(), REFERENCE_SIDE))
        return self._count_cells(xp.minimum(extent, REFERENCE_SIDE))

    def count_positions(self, size: AnyArray) -> AnyArray | np.ndarray:
        """Returns `[2, levels]` window position counts; 0 if a level repeats the previous one."""
        lengths = self.compute_lengths(size)
        xp = get_array_namespace(lengths)
        previous_lengths = xp.pad(lengths[:, :-1], ((0, 0), (1, 0)))
        return xp.where(lengths == previous_lengths, 0, lengths - self.settings.filter_size + 1)

    def make_mask(
        self, limits: Array | np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> Array | np.ndarray:
        """Returns the mask of the entries whose offsets are below the `[2, levels]` `limits`."""
        row_mask = (rows[1] >= 0) & (rows[1] < limits[0][rows[0]])
        column_mask = (columns[:, 1] >= 0) & (columns[:, 1] < limits[1][columns[:, 0]])
        return row_mask[:, None] & column_mask[rows[0] % self.group_count]

    def compute_boxes(self, size: AnyArray, size_index: np.ndarray, position: AnyArray) -> AnyArray:
        """Returns the `[n, 4]` boxes of the windows at `[n, 2]` (row, column) `position`."""
        xp = get_array_namespace(size, position)
        lengths = self.compute_lengths(size)
        levels = self.sizes[size_index]
        cell_counts = xp.stack([lengths[0][levels[:, 0]], lengths[1][levels[:, 1]]], axis=1)
        corners = xp.concatenate([position, position + self.settings.filter_size], axis=1)
        # Integer division gives the same bits in every compiled program; float division does not.
        fixed_point = corners * _FIXED_POINT_SCALE // xp.tile(cell_counts, 2)
        normalized = fixed_point.astype(np.float32) / _FIXED_POINT_SCALE
        pixels = xp.minimum(normalized, 1) * xp.tile(size, 2)[None].astype(np.float32)
        return pixels[:, np.array([1, 0, 3, 2])]
