"""Selects and reads the annotated images that a script runs on."""

import dataclasses

from proposal_jax.data.annotations import Annotation
from proposal_jax.data.datasets import read_dataset
from proposal_jax.data.validation import validate_annotations


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """One split of a VOC directory, or one COCO file.

    Attributes:
        data_dir: the VOC directory, or with `annotations` the directory of the images.
        split: a list in the VOC directory's `ImageSets/Main`. Ignored with `annotations`.
        limit: the number of leading images to keep. Default: all.
        annotations: the COCO file.
    """

    data_dir: str
    split: str | None = None
    limit: int | None = None
    annotations: str | None = None


def load_dataset(spec: DatasetSpec) -> list[Annotation]:
    """Returns the first `spec.limit` annotations, validated against their images."""
    if spec.annotations:
        dataset = read_dataset(spec.annotations, images=spec.data_dir)
    else:
        dataset = read_dataset(spec.data_dir, spec.split)
    return validate_annotations(dataset[: spec.limit])


def get_training_split(evaluation_split: str) -> str:
    """Returns the default VOC split to train on when evaluating on `evaluation_split`."""
    return "train" if evaluation_split == "val" else "trainval"
