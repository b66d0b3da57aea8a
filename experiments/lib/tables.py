"""Formats an evaluation's metrics as table rows."""

from collections.abc import Sequence

import numpy as np

from proposal_jax.data.annotations import Annotation
from proposal_jax.evaluation.metrics import Evaluation
from proposal_jax.utils.markdown import Row


def tabulate_by_class(evaluation: Evaluation, count: int) -> list[Row]:
    """Returns each class's metrics for the top `count` proposals."""
    return [
        {
            "class": name,
            "objects": len(subset.classes),
            f"R0.5@{count}": subset.recall(count, 0.5),
            f"AR@{count}": subset.average_recall(count),
            f"ABO@{count}": subset.average_best_overlap(count),
        }
        for name, subset in evaluation.per_class().items()
    ]


def tabulate_seen_unseen(evaluation: Evaluation, classes: Sequence[str], label: str) -> list[Row]:
    """Returns the recall of `classes` and of all others, or no rows if `classes` has no objects."""
    is_seen = np.isin(evaluation.classes, classes)
    subsets = {
        label: evaluation.select_objects(is_seen),
        f"not {label}": evaluation.select_objects(~is_seen),
    }
    return [
        {
            "classes": name,
            "objects": len(subset.classes),
            **{f"R0.5@{count}": subset.recall(count, 0.5) for count in (10, 100, 1000)},
            **{f"AR@{count}": subset.average_recall(count) for count in (10, 100, 1000)},
        }
        for name, subset in subsets.items()
        if is_seen.any() and len(subset.classes)
    ]


def tabulate_unseen_recall(
    evaluation: Evaluation, dataset: Sequence[Annotation], training_classes: Sequence[str]
) -> list[Row]:
    """Returns Zhang and Torr's Table 4 under each choice of test images and of averaging."""
    is_unseen = ~np.isin(evaluation.classes, training_classes)
    has_training_class = np.array(
        [np.isin(image.classes, training_classes).any() for image in dataset]
    )
    masks = {
        "all": is_unseen,
        "without a training class": ~has_training_class[evaluation.image_indices],
    }
    subsets = {name: evaluation.select_objects(mask) for name, mask in masks.items() if mask.any()}
    return [
        {
            "test images": name,
            "images": int(np.count_nonzero(subset.object_counts)),
            "objects": len(subset.classes),
            "average": "per image" if per_image else "pooled",
            **{
                f"R0.5@{count}": subset.recall(count, per_image=per_image)
                for count in (10, 100, 1000)
            },
        }
        for name, subset in subsets.items()
        for per_image in (False, True)
    ]
