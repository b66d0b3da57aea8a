"""The pickles that Detectron2, Detectron 1 and MMDetection read, written one image at a time."""

import pickle
import pickletools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from proposal_jax.proposal_files.formats.keys import FormatKeys, Key, SourceMetadata
from proposal_jax.proposal_files.records import ImageKey, ProposalDataset, break_score_ties


class _StreamedContainer:
    """A list or dict that is pickled from an iterator, and unpickles as the plain type."""

    def __init__(self, container_type: type, items: Iterable[object]) -> None:
        self.container_type = container_type
        self.items = iter(items)

    def __reduce__(self) -> tuple[Any, ...]:
        items = (self.items, None) if self.container_type is list else (None, self.items)
        return self.container_type, (), None, *items


class _StreamingPickler(pickle._Pickler):
    """The C pickler would buffer a whole file in protocol 2, which has no frames."""

    _BATCHSIZE = 2  # the number of items in memory at a time

    def reducer_override(self, value: object) -> Any:
        """Avoids NumPy 2's reducer, which names a module that older detectors' NumPy 1 lacks."""
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, "<f4", bytearray(value.astype("<f4").tobytes()))
        return NotImplemented


def get_mmdetection_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns the last two path components, which MMDetection looks up."""
    return FormatKeys([image.file for image in images])


def is_detectron2_export(path: Path) -> bool:
    """Returns whether `write_detectron2` made the file."""
    return _has_fields(("ids", "boxes"), path)


def is_detectron1_export(path: Path) -> bool:
    """Returns whether `write_detectron1` made the file."""
    return _has_fields(("indexes", "boxes"), path)


def is_mmdetection_export(path: Path) -> bool:
    """Returns whether `write_mmdetection` made the file."""
    return _has_fields(("bboxes",), path)


def _has_fields(fields: Sequence[str], path: Path) -> bool:
    """Returns whether the pickle has all `fields` and this module's array encoding.

    The opcodes are scanned up to the first array, and never executed.
    """
    missing_strings = {*fields, "<f4"}
    with path.open("rb") as file:
        for opcode, argument, _ in pickletools.genops(file):
            if "BYTES" in opcode.name or "PUT" in opcode.name or opcode.name == "MEMOIZE":
                return False
            missing_strings.discard(argument)
            if not missing_strings:
                return True
    return False


def _write_pickle(content: object, path: Path, protocol: int = 4) -> None:
    with path.open("wb") as file:
        pickler = _StreamingPickler(file, protocol)
        pickler.fast = True  # disables the memo, which would retain every written object
        pickler.dump(content)


def _stream_scores(dataset: ProposalDataset) -> _StreamedContainer:
    return _StreamedContainer(
        list, (break_score_ties(record.proposals.scores) for record in dataset.iterate_records())
    )


def write_detectron2(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes parallel lists of ids, `(x0, y0, x1, y1)` boxes and scores."""
    boxes = _StreamedContainer(
        list, (record.proposals.boxes for record in dataset.iterate_records())
    )
    content = {"ids": list(keys), "boxes": boxes, "objectness_logits": _stream_scores(dataset)}
    _write_pickle(content | {"trained_on": dataset.metadata["trained_on"]}, path)


def write_detectron1(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes parallel lists of ids, boxes with inclusive corners, and scores."""

    def convert_to_inclusive(boxes: np.ndarray) -> np.ndarray:
        bottom_right = (boxes[:, 2:] - 1).clip(0)
        return boxes.clip(None, bottom_right[:, [0, 1, 0, 1]])

    boxes = _StreamedContainer(
        list, (convert_to_inclusive(record.proposals.boxes) for record in dataset.iterate_records())
    )
    content = {"indexes": list(keys), "boxes": boxes, "scores": _stream_scores(dataset)}
    # Detectron 1 runs under Python 2. Its highest protocol stores bytes as text, which is larger.
    _write_pickle(content | {"trained_on": dataset.metadata["trained_on"]}, path, protocol=2)


def write_mmdetection(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes a dict from key to `(x0, y0, x1, y1)` boxes and scores."""
    entries = (
        {"bboxes": record.proposals.boxes, "scores": break_score_ties(record.proposals.scores)}
        for record in dataset.iterate_records()
    )
    _write_pickle(_StreamedContainer(dict, zip(keys, entries, strict=True)), path)
