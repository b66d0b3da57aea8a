"""The records that all formats write and read."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from proposal_jax.core.proposals import Proposals
from proposal_jax.utils.parallel import map_in_parallel

Outlines = list[list[Float[np.ndarray, "_ 2"]]]
"""For each box, the polygons of its mask."""

RELEASE_KEYS = "version", "trained_on"
"""The metadata keys that a release may change without changing any box."""


class ImageKey(NamedTuple):
    """The two identifiers of an image."""

    id: str
    file: str  # the last two path components, as in "JPEGImages/000005.jpg"


class ImageRecord(NamedTuple):
    """One image's result."""

    name: ImageKey
    size: tuple[int, int]  # (height, width); zeros for an unreadable image
    problem: str  # the read error or the warning; empty if there is none
    proposals: Proposals


class ImageProblem(NamedTuple):
    """A read error or a warning to report for one image."""

    file: str
    cause: str
    is_unreadable: bool


@dataclasses.dataclass(frozen=True)
class ProposalDataset:
    """The proposals of a data set, as the input of a writer.

    Attributes:
        metadata: JSON data on the method, its settings and the source.
        image_keys: the images, in the data set's order.
        iterate_records: streams the records from disk in that order. It can be called repeatedly.
        predict_outlines: returns the polygons of each of a record's boxes, if masks are exported.
    """

    metadata: dict[str, Any]
    image_keys: Sequence[ImageKey]
    iterate_records: Callable[[], Iterator[ImageRecord]]
    predict_outlines: Callable[[ImageRecord], Outlines] | None = None

    def iterate_outlines(self) -> Iterator[tuple[ImageRecord, Outlines | None]]:
        """Streams the records, each with the result of any `predict_outlines`."""
        predict = self.predict_outlines
        if predict is None:
            return ((record, None) for record in self.iterate_records())
        return map_in_parallel(lambda record: (record, predict(record)), self.iterate_records())

    def describe_labels(self) -> str:
        """Returns the origin of the labels, for the formats that pass for ground truth."""
        metadata = self.metadata
        text = "Model-labeled by proposal_jax: {method}, trained on {trained_on}.".format(
            **metadata
        )
        if self.predict_outlines:
            text += f" The masks were trained on {metadata['masks_trained_on']}."
        return text


class SavedProposals(NamedTuple):
    """A proposal file of any tool, as the output of a reader. Lists have one entry per row.

    Attributes:
        image_count: the number of rows.
        read_proposals: returns a row's boxes and scores, in descending score order.
        ids: the image ids, or None if the file relies on the data set's order.
        files: the images' `ImageKey.file`, if the file stores them.
        sizes: the images' (height, width), if the file stores them.
        has_annotation_ids: whether `ids` are known to come from a COCO annotation file.
        is_normalized: whether boxes are in fractions of the image, not in pixels.
    """

    image_count: int
    read_proposals: Callable[[int], Proposals]
    ids: list[str] | None = None
    files: list[str] | None = None
    sizes: list[tuple[int, int]] | None = None
    has_annotation_ids: bool = False
    is_normalized: bool = False


def sort_by_score(boxes: Float[np.ndarray, "n 4"], scores: np.ndarray | None = None) -> Proposals:
    """Sorts stably by descending score. Boxes with no score but NaN get their negated ranks."""
    if scores is None or np.isnan(scores).all():
        return Proposals(boxes, -np.arange(len(boxes), dtype=np.float32))
    scores = scores.astype(float).reshape(len(boxes))
    scores[np.isnan(scores)] = -np.inf
    return Proposals(boxes, scores)[np.argsort(-scores, kind="stable")]


def break_score_ties(scores: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """Returns descending `scores` as strictly descending float32, lowered by the fewest ULPs.

    The order then survives a consumer's unstable sort.
    """
    bits = scores.astype(np.float32).view(np.int32).astype(np.int64)
    ordinals = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # adjacent floats differ by 1
    indices = np.arange(len(scores))
    ordinals = np.minimum.accumulate(ordinals + indices) - indices
    bits = np.where(ordinals < 0, -ordinals | 0x80000000, ordinals)
    return bits.astype(np.uint32).view(np.float32)
