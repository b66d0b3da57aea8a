import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from proposal_jax.evaluation.matching import PROTOCOLS

COUNTS = np.array([1, 3, 8, 50])
THRESHOLDS = np.array([0.5, 0.7, 0.9])


def match_best_overlap(iou, threshold):
    return {row for row in range(len(iou)) if any(iou[row] >= threshold)}


def match_dollar(iou, threshold):
    matched = set()
    for column in iou.T:
        candidates = [
            row for row in range(len(iou)) if row not in matched and column[row] >= threshold
        ]
        if candidates:
            matched.add(max(candidates, key=column.__getitem__))
    return matched


def match_hosang(iou, threshold):
    pairs = {}
    for row, column in sorted(np.ndindex(iou.shape), key=lambda index: -iou[index]):
        if row not in pairs and column not in pairs.values():
            pairs[row] = column
    return {row for row, column in pairs.items() if iou[row, column] >= threshold}


@given(
    st.integers(0, 2**31),
    st.integers(0, 7),
    st.integers(0, 12),
    st.sampled_from([match_best_overlap, match_dollar, match_hosang]),
)
def test_match_objects_random_iou_equals_reference(seed, object_count, proposal_count, reference):
    iou = np.random.default_rng(seed).random((object_count, proposal_count))
    if reference is match_hosang:
        iou = iou.round(1)  # with ties
    match_counts, _ = PROTOCOLS[reference.__name__.removeprefix("match_")].match_objects(
        iou, THRESHOLDS
    )
    for count in COUNTS:
        for column, threshold in zip(match_counts.T, THRESHOLDS, strict=True):
            assert set(np.flatnonzero(column <= count)) == reference(iou[:, :count], threshold)
