"""Ke et al.'s Table 1 with 95% percentile intervals, from a bootstrap over images.

Objects in one image are correlated, so whole images are resampled. All methods get the same
resamples, which makes the interval of a difference a paired one.
"""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from proposal_jax.evaluation.metrics import (
    COUNTS,
    THRESHOLDS,
    Evaluation,
    compute_area_under_curve,
    interpolate_count,
)
from proposal_jax.utils.markdown import Row, format_cell

TABLE_IOU = 0.7
_RESAMPLE_COUNT = 2000
_REPORTED_COUNTS = 100, 1000, 5000

Samples = Float[np.ndarray, "samples"]
"""A metric on the data set itself, and then on each resample."""


def sample_metrics(evaluation: Evaluation) -> dict[str, Samples]:
    """Returns each of the table's metrics. A recall that is never reached needs infinite boxes."""
    image_count = len(evaluation.object_counts)
    rng = np.random.default_rng(0)
    weights = rng.multinomial(image_count, np.full(image_count, 1 / image_count), _RESAMPLE_COUNT)
    weights = np.vstack([np.ones(image_count), weights])  # [samples, images]
    match_counts = evaluation.match_counts[:, np.isclose(THRESHOLDS, TABLE_IOU)]
    matched = np.zeros((image_count, len(COUNTS)))
    np.add.at(matched, evaluation.image_indices, match_counts <= COUNTS)
    curves = weights @ matched / np.maximum(weights @ evaluation.object_counts, 1)[:, None]
    return {
        "AUC": compute_area_under_curve(curves),
        **{
            f"N@{percent}%": np.array(
                [interpolate_count(curve, percent / 100) or math.inf for curve in curves]
            )
            for percent in (25, 50, 75)
        },
        **{f"R@{count}": curves[:, COUNTS.tolist().index(count)] for count in _REPORTED_COUNTS},
    }


def format_interval(samples: Samples) -> str:
    """Returns "estimate (low, high)", with a dash for an infinite value."""
    values = samples[0], *np.quantile(samples[1:], [0.025, 0.975], method="inverted_cdf")
    estimate, low, high = (format_cell(value if value < math.inf else None) for value in values)
    return estimate if samples[0] == math.inf else f"{estimate} ({low}, {high})"


def tabulate_recall(evaluations: Mapping[str, Evaluation]) -> list[Row]:
    """Returns one row per method. Each evaluation must cover the top 5,000 boxes."""
    return [
        {"method": name}
        | {key: format_interval(samples) for key, samples in sample_metrics(evaluation).items()}
        for name, evaluation in evaluations.items()
    ]


def tabulate_gains(
    evaluations: Mapping[str, Evaluation], pairs: list[tuple[str, str]]
) -> list[Row]:
    """Returns the gain in AUC and recall of each (method, baseline), on the same images."""
    metrics = {name: sample_metrics(evaluation) for name, evaluation in evaluations.items()}
    keys = "AUC", *(f"R@{count}" for count in _REPORTED_COUNTS)
    return [
        {"method": name, "over": baseline}
        | {key: format_interval(metrics[name][key] - metrics[baseline][key]) for key in keys}
        for name, baseline in pairs
    ]
