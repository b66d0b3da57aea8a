"""The two stages' SVM problems (the paper's Eq. 2 and 3), given their examples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from proposal_jax.ops import svm

_ROW_MULTIPLE = 4096  # rows are padded to a multiple of this, so that problems share programs


class Pairs(NamedTuple):
    """Ranking constraints: example `positive` must outscore `negative`, with weight `counts`."""

    positive: Int[np.ndarray, "pairs"]
    negative: Int[np.ndarray, "pairs"]
    counts: Int[np.ndarray, "pairs"]


def sample_pairs(
    positive_images: Int[np.ndarray, "p"],
    negative_images: Int[np.ndarray, "n"],
    count: int,
    rng: np.random.Generator,
) -> Pairs:
    """Returns `count` random same-image (positive, negative) pairs, with duplicates merged."""
    order = np.argsort(negative_images, kind="stable")
    first, end = (
        np.searchsorted(negative_images[order], positive_images, side) for side in ("left", "right")
    )
    eligible_indices = np.flatnonzero(end > first)
    positive = rng.choice(eligible_indices, count if eligible_indices.size else 0)
    negative = order[rng.integers(first[positive], end[positive])]
    codes, counts = np.unique(positive * len(order) + negative, return_counts=True)
    return Pairs(codes // len(order), codes % len(order), counts)


def _pad_rows(rows: np.ndarray) -> np.ndarray:
    padding = -len(rows) % _ROW_MULTIPLE if len(rows) else _ROW_MULTIPLE
    return np.pad(rows, [(0, padding)] + [(0, 0)] * (rows.ndim - 1))


def _make_row_counts(example_count: int, pairs: Pairs | None) -> np.ndarray:
    return _pad_rows(np.ones(example_count) if pairs is None else pairs.counts).astype(np.float32)


def _append_bias_column(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows.astype(np.float32), ((0, 0), (0, 1)), constant_values=1)


def fit_filter(
    positives: Float[np.ndarray, "p cells"],
    negatives: Float[np.ndarray, "n cells"],
    pairs: Pairs | None,
    norm: svm.Norm,
    cost: float,
) -> Float[np.ndarray, "cells+1"]:
    """Returns one size's filter followed by its bias, which is regularized as in LIBLINEAR."""
    positive_rows = _append_bias_column(positives)
    negative_rows = _append_bias_column(negatives)
    if pairs is None:
        rows = np.vstack([positive_rows, -negative_rows])
    else:
        rows = positive_rows[pairs.positive] - negative_rows[pairs.negative]
    is_penalized = np.ones(rows.shape[1], bool)
    counts = _make_row_counts(len(rows), pairs)
    return np.asarray(
        svm.solve_svm(svm.DenseRows(_pad_rows(rows)), counts, is_penalized, norm, cost)
    )


def fit_calibration(
    positives: tuple[Int[np.ndarray, "p"], Float[np.ndarray, "p segments"]],
    negatives: tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n segments"]],
    pairs: Pairs | None,
    size_count: int,
    norm: svm.Norm,
    cost: float,
) -> Float[np.ndarray, "sizes segments+1"]:
    """Returns every size's `z` and unregularized `e`. Examples are (size index, responses)."""
    size_index, responses = map(np.concatenate, zip(positives, negatives, strict=True))
    # Some sizes' responses have little variance. `e` is unregularized, so centering them improves
    # the conditioning without changing the solution.
    totals = np.stack(
        [np.bincount(size_index, column, size_count) for column in responses.T], axis=1
    )
    means = totals / np.maximum(np.bincount(size_index, minlength=size_count), 1)[:, None]
    values = _append_bias_column(responses - means[size_index])
    term_count = values.shape[1]
    positive_count = len(positives[0])
    values[positive_count:] *= -1
    columns = (size_index[:, None] * term_count + np.arange(term_count)).astype(np.int32)
    if pairs is not None:
        values, columns = (
            np.hstack([array[pairs.positive], array[positive_count + pairs.negative]])
            for array in (values, columns)
        )
    rows = svm.SparseRows(_pad_rows(values).T, _pad_rows(columns).T)
    is_penalized = np.arange(size_count * term_count) % term_count < term_count - 1
    solution = np.array(
        svm.solve_svm(rows, _make_row_counts(len(size_index), pairs), is_penalized, norm, cost)
    )
    solution = solution.reshape(size_count, term_count)
    solution[:, -1] -= (solution[:, :-1] * means).sum(axis=1)
    return solution
