"""Compares merging with reference loops over pixels and sets, written from Eq. 3 to 7."""

import collections
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

from proposal_jax.methods.sas.merging import MERGE_FRACTION, merge_regions
from proposal_jax.methods.sas.region_features import compute_region_features, compute_texture_bins
from proposal_jax.methods.sas.settings import MIXES, SimilarityWeights
from proposal_jax.ops.platform import assume_accelerator

HEIGHT = 48
WIDTH = 64
REGION_COUNT = 150  # enough for rho to fall from 1 to 0
CAPACITY = 160


def compute_reference_histograms(colors, mask):
    color = [np.bincount(plane[mask] * 25 // 256, minlength=25) for plane in colors]
    texture = []
    for plane in colors.astype(float):
        y, x = (ndimage.sobel(plane, axis, mode="nearest") / 8 for axis in (0, 1))
        for gradient in (x, y, (x + y) / 2**0.5, (x - y) / 2**0.5):
            for signed_gradient in (gradient, -gradient):
                bins = np.clip(signed_gradient[mask] // 6, 0, 9).astype(int)
                texture.append(np.bincount(bins, minlength=10))
    return np.concatenate(color), np.concatenate(texture)


class ReferenceSegmentation:
    def __init__(self, photo):
        rng = np.random.default_rng(0)
        self.colors = np.moveaxis(photo[::6, ::7][:HEIGHT, :WIDTH], 2, 0).astype(np.int32)
        seeds = np.ones(HEIGHT * WIDTH, bool)
        seeds[rng.choice(seeds.size, REGION_COUNT, replace=False)] = False
        y, x = ndimage.distance_transform_edt(seeds.reshape(HEIGHT, WIDTH), return_indices=True)[1]
        self.labels = np.unique(y * WIDTH + x, return_inverse=True)[1].reshape(HEIGHT, WIDTH)
        self.contour = (rng.integers(0, 256, (HEIGHT, WIDTH)) / 255).astype(np.float32)
        self.histograms = [
            compute_reference_histograms(self.colors, self.labels == label)
            for label in range(REGION_COUNT)
        ]
        self.regions = jax.jit(self.compute_features)()

    def compute_features(self, capacity=CAPACITY):
        labels = jnp.pad(self.labels.astype(np.int32), ((0, 3), (0, 5)), constant_values=capacity)
        colors = jnp.pad(self.colors, ((0, 0), (0, 3), (0, 5)), constant_values=200)
        textures = compute_texture_bins(colors, jnp.array([HEIGHT, WIDTH]))
        return compute_region_features(
            labels, capacity, colors, textures, jnp.pad(self.contour, ((0, 3), (0, 5)))
        )

    def get_mask(self, members):
        return np.isin(self.labels, list(members))

    def compute_box(self, members):
        y, x = np.nonzero(self.get_mask(members))
        return [x.min(), y.min(), x.max() + 1, y.max() + 1]

    def list_border_strengths(self, first, second):
        """Returns the contour strength at each pair of adjacent pixels, one from each mask."""
        strengths = []
        for a, b, contour in ((first, second, self.contour), (first.T, second.T, self.contour.T)):
            is_border = (a[1:] & b[:-1]) | (b[1:] & a[:-1])
            strengths.extend(np.maximum(contour[1:], contour[:-1])[is_border])
        return strengths

    def intersect_histograms(self, first, second, weights):
        total = 0
        for cue, weight in enumerate((weights.color, weights.texture)):
            a, b = (
                sum(self.histograms[label][cue] for label in members) for members in (first, second)
            )
            total += weight * np.minimum(a / a.sum(), b / b.sum()).sum()
        return total

    def compute_similarity(self, first, second, weights, adaptive, pairwise):
        border = self.list_border_strengths(self.get_mask(first), self.get_mask(second))
        if not border:
            return -np.inf
        pairs = pairwise[np.ix_(list(first), list(second))]
        rho = special.expit((-np.log2(len(first | second) / REGION_COUNT) - 6) / 0.1)
        # As distances, D_L is the most similar pair and D_H the least similar.
        low, high = (pairs.min(), pairs.max())[:: -1 if weights.linkage < 0 else 1]
        area = self.get_mask(first | second).sum()
        x0, y0, x1, y1 = self.compute_box(first | second)
        return (
            self.intersect_histograms(first, second, weights)
            + adaptive * abs(weights.linkage) * (rho * low + (1 - rho) * high)
            + weights.size * (1 - area / self.labels.size)
            + weights.fill * (1 - ((x1 - x0) * (y1 - y0) - area) / self.labels.size)
            + weights.contour * (1 - np.mean(border))
        )


@pytest.fixture(scope="module")
def segmentation(photo):
    return ReferenceSegmentation(photo)


def test_compute_region_features_voronoi_labels_matches_reference(segmentation):
    regions = jax.device_get(segmentation.regions)
    assert not regions.areas[REGION_COUNT:].any()
    valid = regions.edges[0] < CAPACITY
    borders = dict(zip(map(tuple, regions.edges.T[valid]), regions.borders[valid], strict=True))
    assert regions.edges[:, valid].max() == REGION_COUNT - 1
    for label in range(REGION_COUNT):
        assert regions.boxes[label].tolist() == segmentation.compute_box({label})
        for actual, expected in zip(
            regions.histograms, segmentation.histograms[label], strict=True
        ):
            np.testing.assert_array_equal(actual[label], expected)
        mask = segmentation.labels == label
        for actual, other_mask in (
            (borders.get((label, label + 1), [0, 0]), segmentation.labels == label + 1),
            (regions.boundaries[label], ~mask),
        ):
            border = segmentation.list_border_strengths(mask, other_mask)
            assert list(actual) == [len(border), round(255 * sum(border))]


def build_hierarchy(segmentation, weights, **options):
    """Returns the valid rows of one hierarchy, from the first merge to the last."""
    mixes = SimilarityWeights(*np.float32([weights]).T)
    merge = jax.jit(functools.partial(merge_regions, **options))
    hierarchy = jax.tree.map(
        lambda rows: rows[0], jax.device_get(merge(segmentation.regions, mixes))
    )
    order = np.flatnonzero(hierarchy.valid)[np.argsort(-hierarchy.depth[hierarchy.valid])]
    assert hierarchy.depth[order].tolist() == list(range(REGION_COUNT - 1, 0, -1))
    return jax.tree.map(lambda rows: rows[order], hierarchy)


def test_merge_regions_parallel_rounds_match_reference(segmentation):
    """Without histograms the similarities are not rounded to 16 bits, so no near tie flips."""
    weights = SimilarityWeights(size=1, fill=1, contour=3)
    pairwise = np.zeros((REGION_COUNT, REGION_COUNT))

    @functools.cache
    def compute_similarity(pair):
        return segmentation.compute_similarity(*pair, weights, False, pairwise)

    regions = [frozenset({label}) for label in range(REGION_COUNT)]
    unions = []
    while len(regions) > 1:
        best_pairs = collections.Counter(
            max(
                (frozenset({region, other}) for other in regions if other != region),
                key=compute_similarity,
            )
            for region in regions
        )
        ranked = sorted(best_pairs, key=compute_similarity, reverse=True)
        merge_count = math.ceil(MERGE_FRACTION * len(regions))
        pairs = [
            pair for rank, pair in enumerate(ranked) if rank < merge_count or best_pairs[pair] == 2
        ]
        for pair in pairs:
            members = frozenset().union(*pair)
            trees = [region for region in regions if region & members]
            regions = [region for region in regions if region not in trees]
            regions.append(frozenset().union(*trees))
        for region in regions:
            # A tree's least similar merge gives the whole union, and the others their pairs.
            tree_pairs = [frozenset().union(*pair) for pair in pairs if next(iter(pair)) <= region]
            unions += [*tree_pairs[:-1], region] if tree_pairs else []

    def describe_region(members):
        mask = segmentation.get_mask(members)
        strengths = segmentation.list_border_strengths(mask, ~mask)
        return [*segmentation.compute_box(members), np.mean(strengths or [0])]

    actual = build_hierarchy(segmentation, weights, adaptive=False, sequential=False)
    rows = np.column_stack([actual.boxes, actual.mean_contour_strength]).tolist()
    np.testing.assert_allclose(sorted(rows), sorted(map(describe_region, unions)), atol=1e-5)
    assert actual.boxes[-1].tolist() == [0, 0, WIDTH, HEIGHT]


def test_merge_regions_accelerator_block_sizes_give_equal_hierarchy(segmentation):
    weights = SimilarityWeights(color=1, texture=1, size=1, fill=1)
    expected = build_hierarchy(segmentation, weights, adaptive=True, sequential=False)
    with assume_accelerator():
        actual = build_hierarchy(segmentation, weights, adaptive=True, sequential=False)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("weights", "adaptive"),
    [
        pytest.param(
            SimilarityWeights(color=1, texture=1, size=1, fill=1), False, id="selective search"
        ),
        pytest.param(SimilarityWeights(color=1, texture=1, size=1, fill=1), True, id="adaptive"),
        pytest.param(MIXES["no_colour_distance"], True, id="distances"),
        pytest.param(MIXES["all_mean"], True, id="without b2"),
        pytest.param(SimilarityWeights(color=1, size=2, fill=2, contour=3), False, id="contours"),
    ],
)
def test_merge_regions_sequential_merges_most_similar_neighbors(segmentation, weights, adaptive):
    actual = build_hierarchy(segmentation, weights, adaptive=adaptive, sequential=True)
    active_regions = [frozenset({label}) for label in range(REGION_COUNT)]
    pairwise = np.array(
        [
            [segmentation.intersect_histograms(a, b, weights) for b in active_regions]
            for a in active_regions
        ]
    )
    similarities = {
        pair: segmentation.compute_similarity(*pair, weights, adaptive, pairwise)
        for pair in itertools.combinations(active_regions, 2)
    }
    for box, contour_strength in zip(actual.boxes, actual.mean_contour_strength, strict=True):
        # Histograms are rounded to 16 bits, so pairs within that rounding of the best may go first.
        min_similarity = max(similarities.values()) - 2e-3
        best = [
            pair
            for pair in sorted(similarities, key=similarities.get)[::-1][:20]
            if similarities[pair] > min_similarity
        ]
        boundaries = {
            pair: segmentation.list_border_strengths(
                segmentation.get_mask(pair[0] | pair[1]), ~segmentation.get_mask(pair[0] | pair[1])
            )
            for pair in best
        }
        matching = [
            pair
            for pair in best
            if segmentation.compute_box(pair[0] | pair[1]) == box.tolist()
            and abs(np.mean(boundaries[pair] or [0]) - contour_strength) < 1e-5
        ]
        assert matching
        first, second = matching[0]
        active_regions = [members for members in active_regions if members not in (first, second)]
        similarities = {
            pair: value
            for pair, value in similarities.items()
            if not {first, second} & set(pair) and value > -np.inf
        }
        similarities |= {
            (first | second, members): segmentation.compute_similarity(
                first | second, members, weights, adaptive, pairwise
            )
            for members in active_regions
        }
        active_regions.append(first | second)


def test_merge_regions_sequential_any_capacity_gives_equal_hierarchy(segmentation, monkeypatch):
    weights = SimilarityWeights(color=1, texture=1, size=1, fill=1)
    expected = build_hierarchy(segmentation, weights, adaptive=True, sequential=True)
    regions = jax.jit(segmentation.compute_features, static_argnums=0)(2 * CAPACITY)
    monkeypatch.setattr(segmentation, "regions", regions)  # merging trims it to half
    actual = build_hierarchy(segmentation, weights, adaptive=True, sequential=True)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
