"""Compares both forms of every primitive with NumPy or SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from proposal_jax.ops import platform


@pytest.fixture(params=["cpu", "accelerator"])
def run(request):
    """Returns a function that compiles a primitive in one platform's form, and calls it."""

    def compile_and_call(function, *arguments):
        return jax.device_get(jax.jit(function)(*arguments))

    assume = platform.assume_platform if request.param == "cpu" else platform.assume_accelerator
    with assume():
        yield compile_and_call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("width", [7, 80, 512])
def test_row_reductions_int16_match_numpy(run, rng, width):
    values = rng.integers(-2000, 2001, (5, width), np.int16)
    values[0] = 2000  # the sum of 512 of these overflows 16 bits
    np.testing.assert_array_equal(run(platform.sum_rows, values), values.sum(axis=1))
    np.testing.assert_array_equal(run(platform.min_rows, values), values.min(axis=1))


def test_float_sums_match_numpy(run, rng):
    grid = rng.random((5, 6, 3), np.float32)
    np.testing.assert_allclose(run(platform.sum_padded_grid, grid), grid.sum((0, 1)), rtol=1e-6)
    squares = run(lambda rows: platform.sum_over_rows(jnp.square, rows), grid.reshape(30, 3))
    np.testing.assert_allclose(squares, (grid**2).sum((0, 1)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(1,), (64,), (3, 65), (70_001,)], ids=str)
def test_compute_prefix_sums_large_totals_are_exact(run, rng, shape):
    counts = rng.integers(0, 450, shape, np.int32)
    np.testing.assert_array_equal(run(platform.compute_prefix_sums, counts), counts.cumsum(-1))


@pytest.mark.parametrize("capacity", [5, 90])
def test_compact_indices_returns_first_true_indices(run, rng, capacity):
    mask = rng.random(100) < 0.3
    indices, count = run(lambda mask: platform.compact_indices(mask, capacity), mask)
    assert count == mask.sum()
    assert indices.tolist() == [*np.flatnonzero(mask), *[100] * capacity][:capacity]


@pytest.mark.parametrize("count", [1, 4])
def test_find_top_k_ties_go_to_lowest_index(run, rng, count):
    values = rng.integers(-9, -3, 75).astype(np.float32)
    top_values, indices = run(lambda values: platform.find_top_k(values, count), values)
    np.testing.assert_array_equal(indices, np.argsort(-values, kind="stable")[:count])
    np.testing.assert_array_equal(top_values, values[indices])


@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (5, 2)])
def test_convolve_depthwise_matches_scipy(run, rng, kernel_size, stride):
    features = rng.random((9, 8, 3), np.float32)
    kernel = rng.random((kernel_size, kernel_size, 1, 3), np.float32)
    planes = [
        ndimage.correlate(features[:, :, channel], kernel[:, :, 0, channel], mode="constant")
        for channel in range(3)
    ]
    actual = run(lambda *arrays: platform.convolve_depthwise(*arrays, stride), features, kernel)
    np.testing.assert_allclose(actual, np.stack(planes, axis=2)[::stride, ::stride], rtol=1e-5)


@pytest.mark.parametrize("chunk_size", [4, 100])
@pytest.mark.parametrize("fraction", [0, 0.4, 1])
def test_update_selected_visits_each_selected_index_once(rng, chunk_size, fraction):
    mask = rng.random(23) < fraction

    def count_visits(mask):
        return platform.update_selected(
            lambda counts, index: counts.at[index].add(1, mode="drop"),
            jnp.zeros(23, jnp.int32),
            mask,
            chunk_size,
        )

    np.testing.assert_array_equal(jax.jit(count_visits)(mask), mask)


def test_assume_accelerator_retraces_a_jitted_function():
    get_choice = jax.jit(lambda: platform.is_cpu())
    with platform.assume_accelerator():
        assert not get_choice()
    assert get_choice() == (jax.default_backend() == "cpu")


@pytest.mark.parametrize(("target", "is_grouped"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_map_batch_export_has_target_platforms_primitives(target, is_grouped):
    def convolve_batch(batch):
        kernel = jnp.ones((3, 3, 1, 4))
        return platform.map_batch(lambda grid: platform.convolve_depthwise(grid, kernel, 1), batch)

    exported = jax.export.export(jax.jit(convolve_batch), platforms=[target])
    module = exported(np.zeros((2, 5, 5, 4), np.float32)).mlir_module()
    assert ("stablehlo.convolution" in module) == is_grouped


@pytest.mark.parametrize(("counts", "expected"), [([1, 2], 2), ([1, 3], 4), ([7, 1], 8)])
def test_run_last_valid_under_vmap_runs_one_branch_for_all(counts, expected):
    def get_capacity(count):
        branches = [lambda value=value: jnp.int32(value) for value in (8, 4, 2)]
        return platform.run_last_valid(count <= jnp.array([8, 4, 2]), branches)

    assert jax.vmap(get_capacity)(jnp.array(counts)).tolist() == [expected] * 2
