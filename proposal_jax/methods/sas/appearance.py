"""The terms of Eq. 7 that compare histograms: d (Eq. 4), and D_L and D_H (Eq. 5 and 6)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from proposal_jax.methods.sas.region_features import Regions
from proposal_jax.ops.indexing import gather_rows, scatter_rows
from proposal_jax.ops.platform import (
    SIMD_LANES,
    materialize,
    min_rows,
    sum_over_rows,
    sum_rows,
)

_HISTOGRAM_SCALE = 16_000  # the sum of a normalized histogram; two of them fit in 16 bits
_HISTOGRAM_COUNTS = 3, 24  # that a cue concatenates: color, then texture
_COMPLEXITY_CENTER = 6  # lambda in rho
_COMPLEXITY_WIDTH = 0.1  # sigma in rho


class Appearance(NamedTuple):
    """Each region's histograms, one array per cue, and its similarity to every superpixel."""

    counts: tuple[Int[Array, "n _"], ...]
    normalized: tuple[Int[Array, "n _"], ...]  # in fixed point
    linkage: tuple[Int[Array, "n n"], ...]  # min and -max over the region's superpixels, or ()


def _normalize_histograms(counts: tuple[Array, ...], areas: Array) -> tuple[Array, ...]:
    scale = _HISTOGRAM_SCALE / jnp.maximum(areas, 1).astype(jnp.float32)[:, None]
    return tuple(
        jnp.round(cue.astype(jnp.float32) * (scale / histogram_count)).astype(jnp.int16)
        for cue, histogram_count in zip(counts, _HISTOGRAM_COUNTS, strict=False)
    )


def describe_superpixels(regions: Regions, adaptive: bool) -> tuple[Appearance, list[Array]]:
    """Returns the histograms and, if `adaptive`, each cue's intersection for every pair."""
    counts = tuple(
        jnp.pad(cue, ((0, 0), (0, -cue.shape[1] % SIMD_LANES))) for cue in regions.histograms
    )
    normalized = materialize(_normalize_histograms(counts, regions.areas))

    def intersect_all_pairs(cue: Array) -> Array:
        return sum_over_rows(lambda bins: jnp.minimum(bins[:, None], bins[None]), cue.T)

    pairwise = [intersect_all_pairs(cue) for cue in normalized] if adaptive else []
    return Appearance(counts, normalized, ()), pairwise


def add_linkage(appearance: Appearance, pairwise: list[Array], cue_weights: Array) -> Appearance:
    """Returns `appearance` with the linkage of single superpixels, if `pairwise` is not empty."""
    if not pairwise:
        return appearance
    similarity = _sum_cues(pairwise, cue_weights)
    return appearance._replace(linkage=(similarity, -similarity))


def _sum_cues(intersections: list[Array], cue_weights: Array) -> Array:
    terms = [cue_weights[cue].astype(term.dtype) * term for cue, term in enumerate(intersections)]
    return sum(terms[1:], terms[0])


def merge_appearances(
    appearance: Appearance, roots: Int[Array, "k"], children: Int[Array, "k"], areas: Array
) -> Appearance:
    """Adds the regions `children` to the regions `roots`, whose final areas are `areas`."""
    counts = tuple(
        scatter_rows(cue, roots, gather_rows(cue, children), "add") for cue in appearance.counts
    )
    rows = _normalize_histograms(tuple(gather_rows(cue, roots) for cue in counts), areas)
    return Appearance(
        counts,
        jax.tree.map(lambda cue, new: scatter_rows(cue, roots, new), appearance.normalized, rows),
        tuple(
            scatter_rows(matrix, roots, gather_rows(matrix, children), "min")
            for matrix in appearance.linkage
        ),
    )


def compare_appearances(
    appearance: Appearance,
    a: Int[Array, "k"],
    b: Int[Array, "k"],
    cue_weights: Float[Array, "2"],
    linkage_weight: Float[Array, ""],
    roots: Int[Array, "n"],
    superpixel_fractions: Float[Array, "k"],
) -> Float[Array, "k"]:
    """Returns b1 d + b2 (rho D_L + (1 - rho) D_H) for the regions `a` and `b`.

    Args:
        linkage_weight: b2. A negative value swaps D_L and D_H.
        roots: the region of each superpixel.
        superpixel_fractions: the fraction of all superpixels that each pair contains.
    """
    intersections = [
        sum_rows(jnp.minimum(gather_rows(cue, a), gather_rows(cue, b)))
        for cue in appearance.normalized
    ]
    similarity = _sum_cues(intersections, cue_weights).astype(jnp.float32)
    if appearance.linkage:
        is_member = roots.astype(jnp.int16)[None] == b.astype(jnp.int16)[:, None]
        low, negated_high = (
            min_rows(jnp.where(is_member, gather_rows(matrix, a), 2**15 - 1)).astype(jnp.float32)
            for matrix in appearance.linkage
        )
        complexity = -jnp.log2(superpixel_fractions)
        rho = jax.nn.sigmoid((complexity - _COMPLEXITY_CENTER) / _COMPLEXITY_WIDTH)
        rho = jnp.where(linkage_weight < 0, 1 - rho, rho)
        similarity += jnp.abs(linkage_weight) * (rho * low - (1 - rho) * negated_high)
    return similarity / _HISTOGRAM_SCALE
