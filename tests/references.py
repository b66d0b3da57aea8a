"""Slow, plain versions of what the package does quickly."""

import numpy as np


def compute_reference_iou(a, b):
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)


def make_random_boxes(rng, count, side=100):
    low = rng.uniform(0, 0.6 * side, (count, 2))
    return np.hstack([low, low + rng.uniform(0.1 * side, 0.4 * side, (count, 2))]).astype(
        np.float32
    )


def suppress_cells_greedily(scores, radius):
    """Cells in the order that greedy suppression takes them; -inf marks those not eligible."""
    scores = scores.astype(float)
    taken = []
    while scores.max() > -np.inf:
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        taken.append((int(y), int(x)))
        scores[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = -np.inf
    return taken


def compute_svm_objective(weights, margins, norm, cost):
    penalty = np.abs(weights).sum() if norm == "l1" else weights @ weights / 2
    return penalty + cost * (np.maximum(1 - margins, 0) ** 2).sum()
