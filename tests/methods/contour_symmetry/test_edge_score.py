"""Compares edge groups and their scores with reference loops written from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import compute_reference_iou, make_random_boxes
from scipy import ndimage
from skimage import draw

import proposal_jax as pj
from proposal_jax.methods.budget import compute_budget
from proposal_jax.methods.contour_symmetry.edge_groups import (
    STRENGTH_SCALE,
    find_edge_groups,
    trim_groups,
)
from proposal_jax.methods.contour_symmetry.edge_score import (
    build_score_table,
    sum_center_edges,
    sum_enclosed_edges,
    sum_enclosed_edges_on_grid,
)
from proposal_jax.methods.contour_symmetry.region_voting import (
    compute_region_vote,
    deduplicate_regions,
)
from proposal_jax.methods.contour_symmetry.sliding_windows import (
    refine_by_coordinate_ascent,
    select_top_windows,
)
from proposal_jax.methods.sas.search import RegionCandidates

SIDE = 120
CAPACITY = 128
CIRCLE_BOX = [20, 30, 81, 91]


@jax.jit
def analyze_edge_map(edge_map):
    edges = pj.thin(edge_map)
    groups = find_edge_groups(edges, CAPACITY, CAPACITY)
    return edges, groups, build_score_table(groups, 8)


def draw_edge_map(*curves):
    edge_map = np.zeros((SIDE, SIDE), np.float32)
    for index, (y, x) in enumerate(curves):
        edge_map[y, x] = 2 - 0.15 * index
    return jnp.asarray(ndimage.gaussian_filter(edge_map, 1))


@pytest.fixture(scope="module")
def ellipse_edges():
    rng = np.random.default_rng(0)
    ellipses = [
        draw.ellipse_perimeter(
            *rng.integers(20, 100, 2), *rng.integers(8, 35, 2), rotation, (SIDE, SIDE)
        )
        for rotation in rng.uniform(0, 3, 5)
    ]
    return jax.device_get(analyze_edge_map(draw_edge_map(*ellipses, draw.line(3, 5, 110, 90))))


def compute_reference_affinities(edges, labels):
    """Returns the affinity matrix, from the centroid and mean tangent of each group's pixels."""
    count = labels[labels < CAPACITY].max() + 1
    group_statistics = []
    for label in range(count):
        y, x = np.nonzero(labels == label)
        weights = edges.strength[y, x]
        tangent = np.angle((weights * np.exp(2j * edges.normal[y, x])).sum()) / 2 + np.pi / 2
        group_statistics.append((np.average(x + 1j * y, weights=weights), tangent))
    affinity = np.zeros((count, count))
    for i in range(count):
        for j in set(labels[ndimage.binary_dilation(labels == i, np.ones((5, 5)))]) - {i, CAPACITY}:
            phi = np.angle(group_statistics[j][0] - group_statistics[i][0])
            affinity[i, j] = (
                np.cos(group_statistics[i][1] - phi) * np.cos(group_statistics[j][1] - phi)
            ) ** 2
    return affinity


def test_find_edge_groups_ellipses_returns_connected_low_curvature_groups(ellipse_edges):
    edges, groups, _ = ellipse_edges
    np.testing.assert_array_equal(groups.labels < CAPACITY, edges.strength > 0.1)
    valid_labels = np.flatnonzero(groups.magnitudes)
    assert 20 < len(valid_labels) < (edges.strength > 0.1).sum() / 6
    for label in valid_labels:
        y, x = np.nonzero(mask := groups.labels == label)
        assert ndimage.label(mask, np.ones((3, 3)))[1] == 1
        assert groups.boxes[label].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]
        assert groups.magnitudes[label] / STRENGTH_SCALE == pytest.approx(
            edges.strength[mask].sum(), rel=0.02
        )
        angles = np.sort(edges.normal[mask])
        assert np.pi - np.diff(angles, append=angles[0] + np.pi).max() < np.pi / 2 + 0.01


def test_find_edge_groups_ellipses_keeps_four_highest_affinities(ellipse_edges):
    edges, groups, _ = ellipse_edges
    for label, row in enumerate(compute_reference_affinities(edges, groups.labels)):
        np.testing.assert_allclose(groups.affinities[label], np.sort(row)[::-1][:4], atol=0.02)
        is_neighbor = groups.affinities[label] > 0
        np.testing.assert_allclose(
            groups.affinities[label, is_neighbor],
            row[groups.neighbors[label, is_neighbor]],
            atol=0.02,
        )


def compute_reference_magnitudes(edges, labels, count):
    return np.array([edges.strength[labels == label].sum() for label in range(count)])


def compute_reference_weights(labels, affinity, box):
    """Returns whether each group is inside `box`, and its 1 - u of Eq. 9."""
    x0, y0, x1, y1 = box
    is_outside = np.ones((SIDE, SIDE), bool)
    is_outside[y0:y1, x0:x1] = False
    is_inside = ~np.isin(np.arange(len(affinity)), labels[is_outside])
    path_affinity = 1.0 - is_inside
    for _ in affinity:
        path_affinity = np.maximum(path_affinity, (affinity * path_affinity).max(axis=1))
    return is_inside, 1 - np.where(path_affinity < 0.05, 0, path_affinity)


def test_sum_enclosed_edges_on_grid_ellipses_matches_product_of_axis_weights(ellipse_edges):
    edges, groups, table = ellipse_edges
    affinity = compute_reference_affinities(edges, groups.labels)
    magnitudes = compute_reference_magnitudes(edges, groups.labels, len(affinity))
    rows = np.array([[0, SIDE], [10, 80], [35, 115], [50, 60]], np.int32)
    columns = np.array([[0, SIDE], [5, 70], [30, 110]], np.int32)
    row_weights = [
        compute_reference_weights(groups.labels, affinity, (0, y0, SIDE, y1))[1] for y0, y1 in rows
    ]
    column_weights = [
        compute_reference_weights(groups.labels, affinity, (x0, 0, x1, SIDE))[1]
        for x0, x1 in columns
    ]
    expected = [
        [(magnitudes * row * column).sum() for column in column_weights] for row in row_weights
    ]
    assert 0 < expected[1][1] < expected[0][0] / 2
    actual = jax.jit(sum_enclosed_edges_on_grid)(table, rows, columns)
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.5)


def test_edge_sums_random_boxes_match_path_search(ellipse_edges):
    edges, groups, table = ellipse_edges
    affinity = compute_reference_affinities(edges, groups.labels)
    magnitudes = compute_reference_magnitudes(edges, groups.labels, len(affinity))
    boxes = (
        np.round(make_random_boxes(np.random.default_rng(1), 70, 200))
        .clip(0, SIDE)
        .astype(np.int32)
    )
    expected = []
    expected_centers = []
    totals_without_paths = []
    for box in boxes:
        is_inside, weights = compute_reference_weights(groups.labels, affinity, box)
        totals_without_paths.append(magnitudes @ is_inside)
        expected.append(magnitudes @ weights)
        x0, y0, x1, y1 = box
        dx, dy = (box[2:] - box[:2]) // 4
        center = edges.strength[y0 + dy : y1 - dy, x0 + dx : x1 - dx]
        expected_centers.append(center[center > 0.1].sum())
    assert sum(expected) < 0.7 * sum(totals_without_paths)
    np.testing.assert_allclose(
        jax.jit(sum_enclosed_edges)(table, boxes), expected, rtol=0.02, atol=0.5
    )
    np.testing.assert_allclose(
        jax.jit(sum_center_edges)(table, boxes), expected_centers, rtol=0.01, atol=0.05
    )


def test_find_edge_groups_capacity_overflow_drops_weakest_edges():
    edge_map = np.zeros((SIDE, SIDE), np.float32)
    edge_map[10:110:10, 10:50] = np.linspace(0.5, 2, 10)[:, None]
    groups = jax.jit(lambda values: find_edge_groups(pj.thin(values), 4, 4))(jnp.asarray(edge_map))
    rows = np.nonzero(np.asarray(groups.labels) < 4)[0]
    assert rows.size
    assert rows.min() >= 88


def test_find_edge_groups_equal_limit_gives_equal_groups_at_any_capacity(photo):
    edges = pj.thin(jnp.asarray(photo[:SIDE, :SIDE, 0] / np.float32(255)))
    small, large = (
        jax.device_get(jax.jit(find_edge_groups, static_argnums=1)(edges, capacity, 16))
        for capacity in (16, 64)
    )
    assert small.magnitudes.all()
    jax.tree.map(np.testing.assert_array_equal, small, jax.device_get(trim_groups(large, 16)))


def test_coordinate_ascent_top_window_converges_to_circle():
    table = analyze_edge_map(draw_edge_map(draw.circle_perimeter(60, 50, 30)))[2]
    size = jnp.array([SIDE, SIDE])
    boxes, _ = jax.jit(select_top_windows, static_argnums=2)(table, size, 3, 3)
    refined = jax.jit(refine_by_coordinate_ascent, static_argnums=(3, 4))(
        table, boxes, size, 4, 1.5
    )
    assert (
        0.6
        < compute_reference_iou(np.asarray(boxes[0]), CIRCLE_BOX)
        < 0.9
        < compute_reference_iou(np.asarray(refined[0]), CIRCLE_BOX)
    )


def test_compute_region_vote_duplicate_regions_matches_reference():
    rng = np.random.default_rng(0)
    regions = np.round(make_random_boxes(rng, 200))[rng.integers(200, size=501)]
    boxes = make_random_boxes(rng, 60)
    valid = rng.random(501) < 0.8
    strengths = rng.random(501, np.float32)
    expected = [
        sum(
            (strength * max(compute_reference_iou(box, region) - 0.6, 0) / 0.4) ** 2
            for region, strength in zip(regions[valid], strengths[valid], strict=True)
        )
        for box in boxes
    ]
    budget = compute_budget((500, 500), jnp.array([500, 500]))
    weighted_regions = jax.jit(lambda regions: deduplicate_regions(regions, 251, budget))(
        jax.device_put(RegionCandidates(regions, valid, np.ones(501, np.int32), strengths))
    )
    np.testing.assert_array_equal(
        np.asarray(weighted_regions.boxes[weighted_regions.valid]),
        np.unique(regions[valid], axis=0),
    )
    assert max(expected) > 0.2
    np.testing.assert_allclose(
        jax.jit(compute_region_vote)(weighted_regions, boxes), expected, atol=0.003
    )
