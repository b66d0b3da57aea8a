"""Sets images aside, to measure what training gained."""

from collections.abc import Sequence

from proposal_jax.core.model import Model
from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import validate_integer
from proposal_jax.evaluation.metrics import evaluate
from proposal_jax.evaluation.precision import evaluate_precision
from proposal_jax.inference.api import propose_many

_MIN_IMAGE_COUNT = 10  # to hold out any by default
_DEFAULT_DIVISOR = 5
_MAX_DEFAULT_COUNT = 50


def split_held_out(
    dataset: Sequence[Annotation], count: int | None, is_fine_tuning: bool
) -> tuple[list[Annotation], list[Annotation]]:
    """Returns the training images, and `count` evenly spaced ones among those with objects."""
    indices = [index for index, image in enumerate(dataset) if not image.difficult.all()]
    if count is None:
        is_held_out = is_fine_tuning and len(indices) >= _MIN_IMAGE_COUNT
        count = min(len(indices) // _DEFAULT_DIVISOR, _MAX_DEFAULT_COUNT) if is_held_out else 0
    validate_integer("hold_out", count, 0, max(len(indices) - 1, 0))
    held_out = {indices[(2 * row + 1) * len(indices) // (2 * count)] for row in range(count)}
    training_images = [image for index, image in enumerate(dataset) if index not in held_out]
    return training_images, [dataset[index] for index in sorted(held_out)]


def describe_recall(model: Model, dataset: Sequence[Annotation]) -> str:
    """Returns one line with the recall and precision of `model` on `dataset`."""
    proposals = list(propose_many([image.path for image in dataset], model, 100))
    result = evaluate(dataset, proposals)["best_overlap"]
    return (
        f"AR@10 {result.average_recall(10):.3f}, AR@100 {result.average_recall(100):.3f}, "
        f"R0.5@100 {result.recall(100):.3f}, "
        f"P0.5@10 {evaluate_precision(dataset, proposals).precision(10):.3f} "
        f"on {len(dataset)} held-out images with {len(result.classes)} objects"
    )
