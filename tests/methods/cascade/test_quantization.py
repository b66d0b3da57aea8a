import dataclasses
import math

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st

from proposal_jax.methods.cascade import quantization
from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.methods.cascade.settings import CASCADE_PAPER_SETTINGS

ETAS = st.floats(0.3, 0.85)
FRACTIONS = st.floats(0, 1)
SIDE_FUNCTIONS = st.sampled_from(
    [quantization.compute_power_sides, quantization.compute_anchored_sides]
)


@pytest.mark.parametrize(
    ("eta", "size_count", "max_windows_per_size"),
    [(1 / 2, 36, 150), (2 / 3, 121, 50), (3 / 4, 196, 50)],
)
def test_layout_paper_etas_matches_published_counts(eta, size_count, max_windows_per_size):
    layout = Layout(dataclasses.replace(CASCADE_PAPER_SETTINGS, eta=eta))
    assert len(layout.sizes) == size_count
    assert layout.max_windows_per_size == max_windows_per_size


@given(ETAS, SIDE_FUNCTIONS, st.booleans(), FRACTIONS, FRACTIONS)
def test_quantization_any_window_satisfies_proposition_1(
    eta, compute_sides, staggered, height_exponent, width_exponent
):
    sides = compute_sides(eta, 10, 500)
    height, width = sides[0] * (500 / sides[0]) ** np.array([height_exponent, width_exponent])
    groups = quantization.list_width_levels(len(sides), staggered)
    best_iou = max(
        references.compute_reference_iou(
            (-width, -height, width, height),
            (-window_width, -window_height, window_width, window_height),
        )
        for level, window_height in enumerate(sides)
        for window_width in sides[groups[level % len(groups)]]
    )
    assert best_iou >= eta - 1e-9


@given(ETAS, SIDE_FUNCTIONS, st.floats(4, 100), st.floats(101, 2000))
def test_quantization_any_range_satisfies_proposition_2(eta, compute_sides, min_side, max_side):
    sides = compute_sides(eta, min_side, max_side)
    assert len(sides) ** 2 <= (1 + math.ceil(math.log(min_side / max_side, eta))) ** 2
    assert sides[0] * eta <= min_side * (1 + 1e-6)
    assert sides[-1] >= max_side * (1 - 1e-6)
    np.testing.assert_allclose(sides[:-1] / sides[1:], eta)
