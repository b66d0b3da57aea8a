"""Compares each operation on the mosaic with a reference that processes one size at a time."""

import dataclasses

import cv2
import jax
import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate

from proposal_jax.methods.cascade import stage1
from proposal_jax.methods.cascade.features import compute_gradient_mosaic, get_channel_count
from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.methods.cascade.model import Cascade, CascadeWeights
from proposal_jax.methods.cascade.settings import CASCADE_PAPER_SETTINGS, CascadeSettings

MIN_KEY = np.iinfo(np.int32).min
COARSE = dataclasses.replace(CASCADE_PAPER_SETTINGS, min_side=40, windows_per_size=7)
VARIANTS = {
    "default": CascadeSettings(min_side=60, nms_rounds=None, windows_per_size=7),
    "paper": COARSE,
    "2x2": dataclasses.replace(COARSE, filter_size=2, segments=2),
    "16x16": dataclasses.replace(COARSE, filter_size=16, segments=4, eta=2 / 3, min_side=100),
    "odd": CascadeSettings(
        min_side=90,
        filter_size=5,
        margin=2,
        nms_radius=0.9,
        nms_rounds=None,
        staggered=False,
        stretch=False,
    ),
}
SIZE = np.array([300, 451], np.int32)


def compute_mosaic(image, layout):
    return np.asarray(jax.jit(compute_gradient_mosaic, static_argnums=2)(image, SIZE, layout))


def iterate_tiles(mosaic, layout):
    """Yields each size's tile, margin included."""
    heights, widths = layout.compute_lengths(SIZE) + 2 * layout.settings.margin
    for (top, left), (height_level, width_level) in zip(layout.origins, layout.sizes, strict=True):
        yield mosaic[:, top : top + heights[height_level], left : left + widths[width_level]]


def test_gradient_mosaic_grayscale_matches_opencv(photo):
    layout = Layout(COARSE)
    gray = cv2.cvtColor(photo.astype(np.float32), cv2.COLOR_RGB2GRAY)
    for (tile,) in iterate_tiles(compute_mosaic(photo, layout), layout):
        resized = cv2.resize(gray, tile.shape[::-1], interpolation=cv2.INTER_AREA)
        gradient_x, gradient_y = (
            cv2.Sobel(resized, -1, *orders, ksize=1, borderType=cv2.BORDER_REPLICATE)
            for orders in ((1, 0), (0, 1))
        )
        expected = np.minimum(abs(gradient_x) + abs(gradient_y), 255)
        # The mosaic is resampled through a pyramid, so it is slightly more blurred.
        assert np.abs(tile - expected).mean() < 0.2 * expected.mean()


def test_gradient_mosaic_vertical_hue_edge_activates_only_horizontal_channel():
    layout = Layout(VARIANTS["default"])
    image = np.full((300, 451, 3), (200, 50, 50), np.uint8)
    image[:, 226:] = (50, 125, 50)  # equal luminance
    for horizontal, vertical in iterate_tiles(compute_mosaic(image, layout), layout):
        assert not vertical.any()
        assert not horizontal[0].any()
        assert not horizontal[-1].any()
        assert horizontal[1].max() > 200
        assert abs(horizontal[1].argmax() + 1 - horizontal.shape[1] / 2) <= 1


def list_segment_slices(kernel_size, segment_count):
    halves = np.s_[: kernel_size // 2], np.s_[kernel_size // 2 :]
    return {
        1: [np.s_[:, :]],
        2: [(rows, np.s_[:]) for rows in halves],
        4: [(rows, columns) for rows in halves for columns in halves],
    }[segment_count]


@pytest.mark.parametrize(
    "variant",
    [
        "default",
        "2x2",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("paper", "16x16", "odd")),
    ],
)
def test_cascade_random_weights_matches_per_size_reference(photo, variant):
    settings = VARIANTS[variant]
    rng = np.random.default_rng(0)
    cascade = Cascade(settings)
    layout = cascade.layout
    size_count = len(layout.sizes)
    filter_shape = get_channel_count(settings), layout.kernel_size, layout.kernel_size
    weights = CascadeWeights(
        rng.normal(size=(size_count, *filter_shape)).astype(np.float32),
        rng.normal(size=size_count).astype(np.float32),
        rng.normal(size=(size_count, settings.segments + 1)).astype(np.float32),
        np.arange(size_count) != 1,
    )
    params = cascade.make_params(weights)

    @jax.jit
    def run_cascade(params, image, size):
        features = cascade.extract_features(params, image, size)
        boxes, valid = cascade.generate_candidates(features)
        mosaic = compute_gradient_mosaic(image, size, layout)
        return boxes, cascade.score_boxes(features, boxes), valid, mosaic

    boxes, scores, valid, mosaic = jax.device_get(run_cascade(params, photo, SIZE))

    expected = []
    seen_shapes = set()
    for size_index, tile in enumerate(iterate_tiles(mosaic, layout)):
        is_duplicate = tile.shape in seen_shapes  # clamped to the same window as a smaller size
        seen_shapes.add(tile.shape)
        if is_duplicate or not weights.trained[size_index]:
            continue
        scale = np.asarray(params.kernels.scale)[size_index]
        quantized = np.round(weights.filters[size_index] / scale).astype(float)
        assert np.abs(quantized * scale - weights.filters[size_index]).max() < 0.01
        responses = []
        for segment in list_segment_slices(layout.kernel_size, settings.segments):
            masked = np.zeros_like(quantized)
            masked[:, *segment] = quantized[:, *segment]
            responses.append(correlate(tile, masked, "valid", "direct")[0])
        y, x = np.indices(responses[0].shape) + layout.response_origins[size_index][:, None, None]
        keys = sum(responses) // 16 + (y % 32 * 32 + x % 32) / 1024
        cell_size = SIZE / (np.array(tile.shape[1:]) - 2 * settings.margin)
        positions = references.suppress_cells_greedily(keys, layout.nms_radius)
        bias = weights.biases[size_index] / settings.segments
        for position in positions[: layout.max_windows_per_size]:
            inputs = [response[position] * scale + bias for response in responses]
            top, left = position * cell_size
            bottom, right = np.add(position, settings.filter_size) * cell_size
            expected.append(
                [left, top, right, bottom, weights.calibration[size_index] @ [*inputs, 1]]
            )

    expected = np.array(expected)
    actual = np.column_stack([boxes, scores])[valid]
    assert len(actual) == len(expected)
    assert len(expected) > 20
    nearest = np.abs(expected[:, None, :4] - actual[None, :, :4]).max(axis=2).argmin(axis=1)
    np.testing.assert_allclose(actual[nearest], expected, rtol=1e-4, atol=1e-2)


grid_nms = jax.jit(stage1.grid_nms, static_argnums=(1, 2))


@given(st.integers(0, 2**31), st.integers(0, 3))
def test_grid_nms_random_keys_matches_sequential_greedy_nms(seed, radius):
    rng = np.random.default_rng(seed)
    keys = rng.permutation(17 * 23).reshape(17, 23).astype(np.int32)
    keys = np.sort(keys, axis=1) if seed % 2 else keys  # sorted rows give the longest chains
    is_eligible = rng.random(keys.shape) < 0.8
    is_eligible[:, 23 - radius :] = False
    expected = set(references.suppress_cells_greedily(np.where(is_eligible, keys, -np.inf), radius))

    def select_cells(round_count):
        result = grid_nms(np.where(is_eligible, keys, MIN_KEY), radius, round_count)
        return set(map(tuple, np.argwhere(np.asarray(result) > MIN_KEY).tolist()))

    assert select_cells(None) == expected
    assert set() < select_cells(2) <= expected
