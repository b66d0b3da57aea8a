"""Aggregates matches over a data set into recall curves and summary metrics."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from proposal_jax.core.proposals import Proposals, convert_to_boxes
from proposal_jax.data.annotations import Annotation
from proposal_jax.data.validation import AnnotationValidator
from proposal_jax.errors import InputError
from proposal_jax.evaluation.matching import PROTOCOLS, UNMATCHED
from proposal_jax.ops.boxes import box_iou
from proposal_jax.utils.markdown import Row, format_markdown_table

COUNTS = np.array([1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000])
MAX_REPORTED_COUNT = int(COUNTS[-1])
THRESHOLDS = np.arange(50, 101, 5) / 100
_RECALL_PERCENTAGES = 25, 50, 75


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The match of every ground-truth object, as a function of the proposal count.

    Attributes:
        protocol: the name of the matching protocol.
        classes: the class of every object.
        match_counts: the min proposal count that matches an object, per entry of `THRESHOLDS`.
        step_objects, step_counts, step_overlaps: the objects' IoU, as `matching.IouSteps`.
        object_counts: the number of objects in each image. Objects are in image order.
    """

    protocol: str
    classes: Shaped[np.ndarray, "objects"]
    match_counts: Int[np.ndarray, "objects thresholds"]
    step_objects: Int[np.ndarray, "steps"]
    step_counts: Int[np.ndarray, "steps"]
    step_overlaps: Float[np.ndarray, "steps"]
    object_counts: Int[np.ndarray, "images"]

    @property
    def image_indices(self) -> Int[np.ndarray, "objects"]:
        """The index of each object's image."""
        return np.repeat(np.arange(len(self.object_counts)), self.object_counts)

    def compute_overlaps(self, count: int) -> Float[np.ndarray, "objects"]:
        """Returns each object's IoU with its match among the first `count` proposals."""
        overlaps = np.zeros(len(self.classes))
        is_reached = self.step_counts <= validate_count(count)
        np.maximum.at(overlaps, self.step_objects[is_reached], self.step_overlaps[is_reached])
        return overlaps

    def recall(self, count: int, iou: float = 0.5, *, per_image: bool = False) -> float:
        """Computes recall at one proposal count and IoU threshold.

        Args:
            count: the number of top proposals per image.
            iou: the min IoU of a match.
            per_image: whether to average the recalls of the images that have objects, instead of
                pooling the objects.

        Returns:
            The fraction of objects that are matched.

        Raises:
            InputError: if `count` is below 1, if `iou` is outside (0, 1], or if the protocol
                matches in score order and `iou` is not in `THRESHOLDS`.
        """
        columns = np.flatnonzero(np.isclose(THRESHOLDS, iou))
        if columns.size:
            return self._average(
                self.match_counts[:, columns[0]] <= validate_count(count), per_image
            )
        if PROTOCOLS[self.protocol].matches_by_score:
            raise InputError(
                f"under protocol {self.protocol}, iou must be in {THRESHOLDS.tolist()}, not {iou}"
            )
        if not 0 < iou <= 1:
            raise InputError(f"iou must be above 0 and at most 1, not {iou}")
        return self._average(self.compute_overlaps(count) >= iou, per_image)

    def average_recall(self, count: int, *, per_image: bool = False) -> float:
        """Computes average recall (AR).

        Args:
            count: the number of top proposals per image.
            per_image: as for `recall`.

        Returns:
            Recall averaged over IoU thresholds from 0.5 up.

        Raises:
            InputError: if `count` is below 1.
        """
        if PROTOCOLS[self.protocol].integrates_recall:
            return self._average(2 * np.maximum(self.compute_overlaps(count) - 0.5, 0), per_image)
        is_matched = self.match_counts[:, :-1] <= validate_count(count)
        return self._average(is_matched.mean(axis=1), per_image)

    def average_best_overlap(self, count: int) -> float:
        """Returns ABO: the mean matched IoU with the first `count` proposals."""
        return float(self.compute_overlaps(count).mean())

    def mean_average_best_overlap(self, count: int) -> float:
        """Returns MABO: the mean over classes of ABO with the first `count` proposals."""
        evaluations = self.per_class().values()
        return float(np.mean([subset.average_best_overlap(count) for subset in evaluations]))

    def area_under_curve(self, iou: float) -> float:
        """Returns AUC: the area under recall at `iou` against ln(count) / ln(5000)."""
        return float(compute_area_under_curve(self._compute_recall_curve(iou)))

    def count_for_recall(self, recall: float, iou: float) -> float | None:
        """Returns the proposal count that reaches `recall`, interpolated in ln(count), or None."""
        return interpolate_count(self._compute_recall_curve(iou), recall)

    def select_objects(self, mask: Bool[np.ndarray, "objects"]) -> "Evaluation":
        """Returns the evaluation of the objects where `mask` is true."""
        is_selected = mask[self.step_objects]
        return Evaluation(
            self.protocol,
            self.classes[mask],
            self.match_counts[mask],
            (np.cumsum(mask) - 1)[self.step_objects[is_selected]],
            self.step_counts[is_selected],
            self.step_overlaps[is_selected],
            np.bincount(self.image_indices[mask], minlength=len(self.object_counts)),
        )

    def per_class(self) -> dict[str, "Evaluation"]:
        """Splits the evaluation by class.

        Returns:
            The evaluation of every class's objects, by class name.
        """
        return {
            str(name): self.select_objects(self.classes == name) for name in np.unique(self.classes)
        }

    def tabulate_by_count(self, counts: Sequence[int]) -> list[Row]:
        """Returns one row of recall and overlap metrics per proposal count."""
        return [
            {
                "proposals": count,
                "R0.5": self.recall(count, 0.5),
                "R0.7": self.recall(count, 0.7),
                "AR": self.average_recall(count),
                "ABO": self.average_best_overlap(count),
                "MABO": self.mean_average_best_overlap(count),
            }
            for count in counts
        ]

    def summarize(self) -> dict[str, Any]:
        """Returns all metrics as JSON data. Lists are indexed by `counts` and `iou_thresholds`."""
        counts = COUNTS.tolist()

        def summarize_curves(subset: Evaluation) -> dict[str, Any]:
            return {
                "objects": len(subset.classes),
                "recall": [
                    (subset.match_counts <= count).mean(axis=0).tolist() for count in counts
                ],
                "average_recall": [subset.average_recall(count) for count in counts],
                "average_best_overlap": [subset.average_best_overlap(count) for count in counts],
            }

        thresholds = THRESHOLDS.tolist()
        return {
            "counts": counts,
            "iou_thresholds": thresholds,
            **summarize_curves(self),
            "recall_per_image": [
                [self.recall(count, iou, per_image=True) for iou in thresholds] for count in counts
            ],
            "mean_average_best_overlap": [
                self.mean_average_best_overlap(count) for count in counts
            ],
            "area_under_curve": [self.area_under_curve(iou) for iou in thresholds],
            "count_for_recall": {
                f"{percentage}%": [
                    self.count_for_recall(percentage / 100, iou) for iou in thresholds
                ]
                for percentage in _RECALL_PERCENTAGES
            },
            "per_class": {
                name: summarize_curves(subset) for name, subset in self.per_class().items()
            },
        }

    def __repr__(self) -> str:
        table = format_markdown_table(self.tabulate_by_count((1, 10, 100, 1000)))
        return f"{len(self.classes)} objects, protocol {self.protocol}\n\n{table}"

    _repr_markdown_ = __repr__

    def _average(self, values: Shaped[np.ndarray, "objects"], per_image: bool) -> float:
        weights = 1 / self.object_counts[self.image_indices] if per_image else None
        return float(np.average(values, weights=weights))

    def _compute_recall_curve(self, iou: float) -> np.ndarray:
        return np.array([self.recall(count, iou) for count in COUNTS.tolist()])


def compute_area_under_curve(curves: Float[np.ndarray, "*b counts"]) -> Float[np.ndarray, "*b"]:
    """Returns the area under the recalls at `COUNTS`, against ln(count) / ln(5000)."""
    return np.asarray(np.trapezoid(curves, np.log(COUNTS) / np.log(COUNTS[-1])))


def interpolate_count(curve: Float[np.ndarray, "counts"], recall: float) -> float | None:
    """Returns where the recalls at `COUNTS` reach `recall`, interpolated in ln(count), or None."""
    if curve.max() < recall:
        return None
    end = int(np.argmax(curve >= recall))
    span = slice(max(end - 1, 0), end + 1)
    return float(np.exp(np.interp(recall, curve[span], np.log(COUNTS[span]))))


def validate_count(count: int) -> int:
    """Returns `count`, capped below `UNMATCHED`. Raises `InputError` if it is below 1."""
    if not isinstance(count, numbers.Real) or not float(count) >= 1:
        raise InputError(f"count must be a number of at least 1, not {count!r}")
    return min(count, UNMATCHED - 1)


def evaluate(
    dataset: Sequence[Annotation],
    proposals: Iterable[Proposals | ArrayLike],
    protocols: Sequence[str] = ("best_overlap",),
) -> dict[str, Evaluation]:
    """Matches proposals with ground truth under each protocol, in one pass over `proposals`.

    Args:
        dataset: the ground truth of each image.
        proposals: for each image of `dataset`, `Proposals` or `[N, 4]` boxes, by descending score.
        protocols: names in `best_overlap`, `dollar`, `hosang` and `coco`.

    Returns:
        An `Evaluation` for each protocol.

    Raises:
        InputError: if the lengths differ, or if an annotation does not fit its image.
    """
    protocols = [protocols] if isinstance(protocols, str) else protocols
    validate_protocols(dataset, protocols)
    return match_dataset(dataset, proposals, protocols)


def validate_protocols(dataset: Sequence[Annotation], protocols: Sequence[str]) -> None:
    """Raises `InputError` if a protocol is unknown, or evaluates no object of `dataset`."""
    for name in protocols:
        if name not in PROTOCOLS:
            raise InputError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
        if not any(get_evaluated_mask(annotation, name).any() for annotation in dataset):
            raise InputError(f"dataset has no objects that protocol {name!r} evaluates")


def match_dataset(
    dataset: Sequence[Annotation],
    proposals: Iterable[Proposals | ArrayLike],
    protocols: Sequence[str],
) -> dict[str, Evaluation]:
    """`evaluate`, for a part of a data set, which may have no objects."""
    rows = []
    for annotation, entry in iterate_validated_pairs(dataset, proposals):
        boxes = convert_to_boxes(entry, np.float64)
        rows.append([match_image(annotation, boxes, name) for name in protocols])
    return dict(zip(protocols, map(concatenate_evaluations, zip(*rows, strict=True)), strict=True))


def iterate_validated_pairs[Entry](
    dataset: Sequence[Annotation], proposals: Iterable[Entry]
) -> Iterator[tuple[Annotation, Entry]]:
    """Yields each annotation, clipped to its image, with that image's proposals."""
    if isinstance(proposals, Mapping):
        raise InputError(
            "proposals must be in the order of dataset, not a mapping; pass "
            "(proposals[image.id] for image in dataset)"
        )
    validator = AnnotationValidator()
    for index, (annotation, entry) in enumerate(itertools.zip_longest(dataset, proposals)):
        if annotation is None or entry is None:
            actual = "more" if annotation is None else index
            raise InputError(f"dataset has {len(dataset)} images, but proposals has {actual}")
        yield validator.validate(annotation, getattr(entry, "image_size", None)), entry
    validator.finish()


def match_image(image: Annotation, boxes: Float[np.ndarray, "_ 4"], protocol: str) -> Evaluation:
    """Returns the evaluation of one image's `boxes`, which are in descending score order."""
    rules = PROTOCOLS[protocol]
    is_evaluated = get_evaluated_mask(image, protocol)
    iou = box_iou(image.boxes[is_evaluated] - rules.box_offset, boxes - rules.box_offset)
    match_counts, steps = rules.match_objects(iou, THRESHOLDS)
    object_counts = is_evaluated.sum(keepdims=True)
    return Evaluation(protocol, image.classes[is_evaluated], match_counts, *steps, object_counts)


def concatenate_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Returns one evaluation of the objects of all `evaluations`, which share a protocol."""
    offsets = np.cumsum([0, *(len(evaluation.classes) for evaluation in evaluations)])
    rows = (
        (
            evaluation.classes,
            evaluation.match_counts,
            evaluation.step_objects + offset,
            evaluation.step_counts,
            evaluation.step_overlaps,
            evaluation.object_counts,
        )
        for evaluation, offset in zip(evaluations, offsets, strict=False)
    )
    return Evaluation(evaluations[0].protocol, *map(np.concatenate, zip(*rows, strict=True)))


def get_evaluated_mask(annotation: Annotation, protocol: str) -> Bool[np.ndarray, "_"]:
    """Returns which objects count under `protocol`."""
    return ~annotation.difficult | PROTOCOLS[protocol].includes_difficult


def tabulate_by_threshold(evaluation: Evaluation) -> list[Row]:
    """Returns one row per IoU threshold: AUC, and the proposal counts for three recall levels."""
    return [
        {
            "IoU": str(iou),
            "AUC": evaluation.area_under_curve(iou),
            **{
                f"N@{percentage}%": evaluation.count_for_recall(percentage / 100, iou)
                for percentage in _RECALL_PERCENTAGES
            },
        }
        for iou in (0.5, 0.7)
    ]
