"""Measures the cascade's latency for any K, filter size and R, without training."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from lib import timing
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.core.model import Model
from proposal_jax.inference.api import propose
from proposal_jax.methods.cascade.features import get_channel_count
from proposal_jax.methods.cascade.model import Cascade, CascadeWeights
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.registry import (
    build_model,
    get_weights_directories,
)


def build_untrained_cascade(settings: CascadeSettings) -> Model:
    """Returns a cascade whose filters are all the resized mean filter of `cascade_paper`.

    Weights affect latency only through the number of NMS rounds that their responses need.
    """
    checkpoint = restore_checkpoint(get_weights_directories()["cascade_paper"])
    layout = Cascade(settings).layout
    mean_filter = checkpoint.arrays["filters"][checkpoint.arrays["trained"], 0].mean(axis=0)
    resized = cv2.resize(mean_filter, (layout.kernel_size, layout.kernel_size))
    size_count = len(layout.sizes)
    weights = CascadeWeights(
        np.tile(resized, (size_count, get_channel_count(settings), 1, 1)),
        np.zeros(size_count, np.float32),
        np.ones((size_count, settings.segments + 1), np.float32),
        np.ones(size_count, bool),
    )
    return build_model(settings, weights._asdict(), checkpoint.trained_on)


def measure_latency(settings: CascadeSettings, image_paths: Sequence[Path]) -> dict[str, float]:
    """Returns the mean and standard deviation of warm `propose` latency over `image_paths`."""
    model = build_untrained_cascade(settings)
    propose(image_paths[0], model)
    times = [1000 * timing.measure_seconds(propose, path, model) for path in image_paths]
    return {"mean": statistics.mean(times), "deviation": statistics.pstdev(times)}


def plot_latency(times: Mapping[tuple[int, int, int], Mapping[str, float]]) -> Figure:
    """Plots latency against filter size. `times` holds `milliseconds` by (K, R, filter size)."""
    size_counts, segment_counts, filter_sizes = (
        list(dict.fromkeys(values)) for values in zip(*times, strict=True)
    )
    result = Figure(figsize=(10, 3.2), dpi=100, layout="constrained")
    row = result.subplots(1, len(size_counts), sharey=True, squeeze=False)[0]
    for axes, size_count in zip(row, size_counts, strict=True):
        for segments in segment_counts:
            means = [
                times[size_count, segments, filter_size]["mean"] for filter_size in filter_sizes
            ]
            axes.plot(
                [f"{side}x{side}" for side in filter_sizes],
                means,
                marker=".",
                label=f"R = {segments}",
            )
        axes.set(title=f"K = {size_count}", xlabel="Filter", yscale="log")
        axes.grid(alpha=0.3)
    row[0].set_ylabel("Milliseconds per image")
    row[0].legend()
    return result
