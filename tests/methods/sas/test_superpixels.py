import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage.measure import label

from proposal_jax.methods.sas.superpixels import compute_superpixel_levels, compute_superpixels

segment_image = jax.jit(compute_superpixels, static_argnums=2)
SIZE = jnp.array([60, 80])


def compute_labels(image, count, initial_labels=None, boundary_cost=None):
    colors = np.moveaxis(image, 2, 0).astype(np.int32)
    return np.asarray(segment_image(colors, SIZE, count, initial_labels, boundary_cost))


@pytest.fixture(scope="module")
def small_image(photo):
    return photo[::4, ::5][:64, :90]


@pytest.mark.parametrize("count", [7, 150])
def test_superpixels_natural_image_are_connected_and_near_requested_count(small_image, count):
    labels = compute_labels(small_image, count)
    assert (labels[60:] == count).all()
    assert (labels[:, 80:] == count).all()
    unique_labels = np.unique(labels[:60, :80])
    assert unique_labels.tolist() == list(range(len(unique_labels)))
    assert 0.85 * count <= len(unique_labels) <= count
    assert label(labels[:60, :80] + 1, connectivity=1).max() == len(unique_labels)


def test_superpixel_levels_are_nested_and_independent_of_padding(small_image):
    """More padding makes the contracted graph larger, so the grid's rounds end earlier."""
    colors = np.moveaxis(small_image, 2, 0).astype(np.int32)
    segment = jax.jit(compute_superpixel_levels, static_argnums=3)
    tight, padded = (
        np.asarray(segment(planes, SIZE, jnp.array([150, 20]), 160))[:, :60, :80]
        for planes in (colors, np.pad(colors, ((0, 0), (0, 70), (0, 90)), constant_values=9))
    )
    np.testing.assert_array_equal(tight, padded)
    assert tight.max(axis=(1, 2)).tolist() == [149, 19]
    assert len(np.unique(tight.reshape(2, -1), axis=1).T) == 150


def test_superpixels_noisy_blocks_do_not_cross_block_boundaries():
    rng = np.random.default_rng(0)
    blocks = np.add.outer(np.arange(64) // 23 * 3, np.arange(90) // 31)
    image = (blocks * 25)[:, :, None] + rng.integers(0, 8, (64, 90, 3))
    labels = compute_labels(image, 150)[:60, :80]
    for index in np.unique(labels):
        assert len(np.unique(blocks[:60, :80][labels == index])) == 1


def test_superpixels_boundary_cost_separates_equal_colors():
    image = np.random.default_rng(0).integers(0, 8, (64, 90, 3))
    boundary_cost = np.zeros((64, 90), np.float32)
    boundary_cost[:, 40] = 300
    labels = compute_labels(image, 150, boundary_cost=boundary_cost)
    assert not set(labels[:60, :40].ravel()) & set(labels[:60, 41:80].ravel())


def test_superpixels_initial_labels_are_merged_only_above_count(small_image):
    tiles = np.add.outer(np.arange(64) // 10 * 100, np.arange(90) // 10).astype(np.int32)
    renumbered = compute_labels(small_image, 150, tiles)[:60, :80]
    expected = np.unique(tiles[:60, :80].ravel(), return_inverse=True)[1]
    np.testing.assert_array_equal(renumbered.ravel(), expected)
    merged = compute_labels(small_image, 7, tiles)[:60, :80]
    assert merged.max() == 6
    np.testing.assert_array_equal(merged, merged[::10, ::10].repeat(10, 0).repeat(10, 1))
