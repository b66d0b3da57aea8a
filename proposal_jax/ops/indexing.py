"""Gathers, scatters, top-k and pointer jumping with static shapes."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from proposal_jax.ops.platform import compute_prefix_sums, run_while_loop


def gather_rows(values: Shaped[Array, "n ..."], index: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """Returns `values[index]` for a non-negative `index`, which is clipped if out of range."""
    return jnp.take(values, index, axis=0, mode="clip")


def scatter_rows(
    target: Shaped[Array, "n ..."],
    index: Int[Array, "..."],
    values: Shaped[Array, "..."] | float,
    operation: Literal["set", "add", "min", "max"] = "set",
) -> Shaped[Array, "n ..."]:
    """Returns `target` with `values` at a non-negative `index`; one out of range is ignored."""
    return getattr(target.at[index], operation)(values, mode="drop", wrap_negative_indices=False)


def unravel_index(index: Int[Array, "*n"], width: int) -> tuple[Int[Array, "*n"], Int[Array, "*n"]]:
    """Returns the row and column of a non-negative `index`, without `divmod`'s sign handling."""
    return jax.lax.div(index, np.int32(width)), jax.lax.rem(index, np.int32(width))


def compute_log_levels(values: Float[Array, "*n"], origin: float) -> Int[Array, "*n"]:
    """Returns about `2 ** 23 * log2(values / origin)`, in the order of non-negative `values`.

    The bits of a float32 increase with it, so this is exact on every platform.
    """
    return jax.lax.bitcast_convert_type(values, jnp.int32) - np.float32(origin).view(np.int32)


def select_top_k_unsorted(
    levels: Int[Array, "n"], max_level: int, capacity: int, limit: int | Array | None = None
) -> tuple[Int[Array, "capacity"], Bool[Array, "capacity"]]:
    """Returns the ascending indices of the highest positive `levels`, and a valid mask.

    It selects `capacity` of them, or `limit` if that smaller count is given. Ties go to the lowest
    index. Unlike `top_k` this does not sort, so it stays fast for thousands.
    """
    count = capacity if limit is None else limit
    bins = jnp.where(levels > 0, max_level + 1 - levels, max_level + 1)  # highest first, from 1
    tail_counts = compute_prefix_sums(
        scatter_rows(jnp.zeros(max_level + 1, jnp.int32), bins, 1, "add")
    )
    cutoff = (tail_counts <= count).sum(dtype=jnp.int32)  # the first bin that does not fit entirely
    is_above = bins < cutoff
    is_tied = (bins == cutoff) & (levels > 0)
    tie_count = count - gather_rows(tail_counts, cutoff - 1)
    above_ranks, tie_ranks = compute_prefix_sums(jnp.stack([is_above, is_tied]))
    ranks = above_ranks + jnp.minimum(tie_ranks, tie_count)
    rows = jnp.where(is_above | (is_tied & (tie_ranks <= tie_count)), ranks - 1, capacity)
    index = scatter_rows(jnp.zeros(capacity, jnp.int32), rows, jnp.arange(len(levels)))
    return index, jnp.arange(capacity) < ranks[-1]


def find_roots(name: str, parents: Int[Array, "n"]) -> Int[Array, "n"]:
    """Returns each node's root in a forest, by pointer jumping in a loop with this `name`."""

    def jump_pointers(state: tuple[Array, Array]) -> tuple[Array, Array]:
        parents = state[0]
        ancestors = gather_rows(parents, gather_rows(parents, gather_rows(parents, parents)))
        return ancestors, (gather_rows(parents, ancestors) != ancestors).any()

    state = parents, jnp.bool_(True)
    return run_while_loop(name, lambda state: state[1], jump_pointers, state)[0]
