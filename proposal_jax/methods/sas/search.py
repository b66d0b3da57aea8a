"""Builds every hierarchy of a search strategy for one image, and concatenates their boxes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.errors import InputError
from proposal_jax.methods.budget import compute_budget
from proposal_jax.methods.sas import box_alignment
from proposal_jax.methods.sas.merging import Hierarchy, merge_regions
from proposal_jax.methods.sas.region_features import (
    Regions,
    compute_mean_contour,
    compute_region_features,
    compute_texture_bins,
)
from proposal_jax.methods.sas.settings import MIXES, SearchSettings, SimilarityWeights
from proposal_jax.methods.sas.superpixels import compute_superpixel_levels
from proposal_jax.ops.boxes import clip_boxes
from proposal_jax.ops.color import average_pool, convert_color
from proposal_jax.ops.indexing import gather_rows, scatter_rows
from proposal_jax.ops.padding import pad_axis
from proposal_jax.ops.platform import (
    SIMD_LANES,
    get_block_sizes,
    map_rows,
    materialize,
    update_selected,
)

CELL_SIZE = 2  # in pixels; labels from the caller are used at full resolution
_HALVING_SIDES = (128,)  # the superpixel counts halve for an image of at most this long side


class RegionCandidates(NamedTuple):
    """The regions of all hierarchies, in pixels. Many have the same box."""

    boxes: Float[Array, "n 4"]
    valid: Bool[Array, "n"]
    depth: Int[Array, "n"]  # in merges from the root of its hierarchy, starting at 1
    mean_contour_strength: Float[Array, "n"]  # along the region's boundary


def search_regions(
    image: UInt8[Array, "h w 3"],
    size: Int[Array, "2"],
    settings: SearchSettings,
    labels: Int[Array, "... h w"] | None = None,
    contour: Float[Array, "h w"] | None = None,
) -> RegionCandidates:
    """Returns all regions. `labels` is one superpixel map, or one per color space and level."""
    regions, superpixel_boxes = group_superpixels(image, size, settings, labels, contour)
    aligned = align_regions(regions, superpixel_boxes) if settings.tighten else regions
    return concatenate_variants(regions, aligned, superpixel_boxes, settings)


def group_superpixels(
    image: UInt8[Array, "h w 3"],
    size: Int[Array, "2"],
    settings: SearchSettings,
    labels: Int[Array, "... h w"] | None = None,
    contour: Float[Array, "h w"] | None = None,
) -> tuple[RegionCandidates, Float[Array, "m 4"]]:
    """Returns the regions before box alignment, and the boxes of the finest superpixels."""
    strategy = settings.strategy
    cell_size = CELL_SIZE if labels is None else 1
    map_counts = len(strategy.spaces), len(strategy.counts)
    if labels is None and settings.felzenszwalb:
        raise InputError(
            "felzenszwalb is true, but labels is None; Felzenszwalb runs on the host, "
            "so pass the result of model.segmenter to apply"
        )
    if labels is not None and labels.shape[:-2] not in ((), map_counts):
        raise InputError(
            f"an image's labels must be [H, W] or [{map_counts[0]}, {map_counts[1]}, H, W], "
            f"not {list(labels.shape)}"
        )
    grid_size = -(-size // cell_size)
    rgb = jnp.stack([average_pool(image[:, :, channel], size, cell_size) for channel in range(3)])
    colors = materialize(jnp.stack([convert_color(rgb, space) for space in strategy.spaces]))
    contour = None if contour is None else average_pool(contour, size, cell_size)
    boundary_cost = None
    if contour is not None and strategy.contour_weight:
        boundary_cost = strategy.contour_weight * contour
    uses_texture = any(MIXES[name].texture for name in strategy.mixes)

    budget = compute_budget(image.shape, size, _HALVING_SIDES if labels is None else ())
    capacity = budget.get_capacity(strategy.counts[0])
    capacity += -capacity % SIMD_LANES
    counts = budget.get_limit(jnp.array(strategy.counts, jnp.int32))
    mixes = SimilarityWeights(*np.float32([MIXES[name] for name in strategy.mixes]).T)

    def group_in_space(colors: Array, input_labels: Array | None) -> Hierarchy:
        """Returns [levels, mixes + 1, capacity] regions; the last row has the superpixels."""
        textures = materialize(compute_texture_bins(colors, grid_size)) if uses_texture else None

        def segment(counts: Array, labels: Array | None) -> Array:
            return compute_superpixel_levels(
                colors, grid_size, counts, capacity, labels, boundary_cost
            )

        def group_level(superpixels: Array) -> Hierarchy:
            regions = compute_region_features(superpixels, capacity, colors, textures, contour)
            hierarchies = merge_regions(
                regions, mixes, adaptive=settings.adaptive, sequential=settings.sequential
            )
            return jax.tree.map(
                lambda merged, leaves: jnp.concatenate([merged, leaves[None]]),
                hierarchies,
                _get_leaves(regions),
            )

        if input_labels is None:
            return map_rows(group_level, segment(counts, None))
        return map_rows(group_level, map_rows(segment, counts[:, None], input_labels)[:, 0])

    if labels is not None:
        labels = jnp.broadcast_to(labels, (*map_counts, *image.shape[:2]))
    hierarchies = map_rows(group_in_space, colors, labels)

    # A region's row must not depend on the padding, since `sas` ranks by random numbers.
    boxes, depth, valid, strength = (
        pad_axis(field, 3, strategy.counts[0]) for field in hierarchies
    )
    boxes = jnp.where(valid[..., None], clip_boxes(cell_size * boxes, size), 0).astype(jnp.float32)
    candidates = [
        RegionCandidates(
            boxes[:, level, :, :count].reshape(-1, 4),
            *(field[:, level, :, :count].ravel() for field in (valid, depth, strength)),
        )
        for level, count in enumerate(strategy.counts)
    ]
    return _concatenate_candidates(candidates), boxes[0, 0, -1]


def _get_leaves(regions: Regions) -> Hierarchy:
    """Returns the superpixels, which all mixes share, at a depth below every merge."""
    valid = regions.areas > 0
    depth = jnp.broadcast_to(valid.sum(dtype=jnp.int32), valid.shape)
    return Hierarchy(regions.boxes, depth, valid, compute_mean_contour(regions.boundaries))


def _concatenate_candidates(candidates: list[RegionCandidates]) -> RegionCandidates:
    return RegionCandidates(*map(jnp.concatenate, zip(*candidates, strict=True)))


def _map_valid_boxes(
    function: Callable[[Array], Array], regions: RegionCandidates
) -> RegionCandidates:
    """Replaces the valid boxes. About half of the rows are padding, which a CPU then skips."""

    def update_boxes(boxes: Array, index: Array) -> Array:
        return scatter_rows(boxes, index, function(gather_rows(regions.boxes, index)))

    chunk_size = get_block_sizes().box_matching
    return regions._replace(
        boxes=update_selected(update_boxes, regions.boxes, regions.valid, chunk_size)
    )


def align_regions(
    regions: RegionCandidates, superpixel_boxes: Float[Array, "m 4"]
) -> RegionCandidates:
    """Returns `regions` after box alignment."""
    return _map_valid_boxes(
        lambda boxes: box_alignment.align_boxes(boxes, superpixel_boxes), regions
    )


def concatenate_variants(
    regions: RegionCandidates,
    aligned: RegionCandidates,
    superpixel_boxes: Float[Array, "m 4"],
    settings: SearchSettings,
) -> RegionCandidates:
    """Returns the regions before or after alignment, their expansions, and any unaligned ones."""
    variants = [aligned if settings.tighten else regions]
    for percent in settings.expansions:
        expand = functools.partial(
            box_alignment.expand_boxes,
            superpixel_boxes=superpixel_boxes,
            min_coverage=percent / 100,
        )
        variants.append(_map_valid_boxes(expand, variants[0]))
    if settings.tighten and settings.keep_unaligned:
        variants.append(regions)
    return _concatenate_candidates(variants)
