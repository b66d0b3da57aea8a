import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from proposal_jax.ops.indexing import find_roots, select_top_k_unsorted

LEVELS = st.lists(st.integers(0, 5), min_size=37, max_size=37)


@given(LEVELS, st.sampled_from([1, 10, 50]), st.integers(0, 50))
def test_select_top_k_unsorted_random_levels_matches_stable_sort(levels, capacity, limit):
    limit = min(limit, capacity)
    index, valid = jax.jit(select_top_k_unsorted, static_argnums=(1, 2))(
        jnp.array(levels), 5, capacity, limit
    )
    top_indices = np.argsort(-np.array(levels), kind="stable")[:limit]
    assert np.asarray(index)[np.asarray(valid)].tolist() == sorted(
        position for position in top_indices if levels[position]
    )


@given(LEVELS)
def test_find_roots_random_forest_matches_following_parents(steps):
    parents = np.maximum(np.arange(len(steps)) - steps, 0).astype(np.int32)
    expected = np.arange(len(steps))
    for _ in steps:
        expected = parents[expected]
    np.testing.assert_array_equal(jax.jit(find_roots, static_argnums=0)("test", parents), expected)
