"""A COCO annotation file with one category, as labeling tools import it."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from proposal_jax.proposal_files.formats import coco
from proposal_jax.proposal_files.formats.keys import (
    CLASS_NAME,
    FormatKeys,
    Key,
    SourceMetadata,
    get_relative_path,
)
from proposal_jax.proposal_files.records import ImageKey, ProposalDataset, break_score_ties
from proposal_jax.utils.files import compute_checksum, read_header

_HEADER = b'{"annotations":[\n'
_FOOTER = re.compile(rb'"contributor":"proposal_jax crc32: (\d+)"\}\}\n')


def get_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns a COCO source's own ids, and otherwise 1, 2, ..."""
    if source["kind"] == "coco":
        return coco.get_keys(images, source)
    return FormatKeys(range(1, len(images) + 1))


def write(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes one annotation per line, streaming by image. Unreadable images are omitted."""
    checksum = 0
    with path.open("wb") as file:
        for line in _iterate_lines(dataset, keys):
            checksum = compute_checksum([line], checksum)
            file.write(line)
        file.write(f'"contributor":"proposal_jax crc32: {checksum}"}}}}\n'.encode())


def _iterate_lines(dataset: ProposalDataset, keys: Sequence[Key]) -> Iterator[bytes]:
    """Yields the file up to the last member of `info`."""
    yield _HEADER
    images = []
    annotation_count = 0
    for key, (record, outlines) in zip(keys, dataset.iterate_outlines(), strict=True):
        if not any(record.size):
            continue
        file_name = get_relative_path(record.name, dataset.metadata["source"])
        images.append(
            {"id": key, "file_name": file_name, "width": record.size[1], "height": record.size[0]}
        )
        corners = record.proposals.boxes.astype(float).round(2)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2).tolist()
        scores = break_score_ties(record.proposals.scores).tolist()
        for index, (box, score) in enumerate(zip(boxes, scores, strict=True)):
            annotation_count += 1
            entry = {"id": annotation_count, "image_id": key, "category_id": 1, "bbox": box}
            entry |= {"area": round(box[2] * box[3], 2), "iscrowd": 0, "score": score}
            if outlines is not None:
                entry |= _describe_polygons(outlines[index])
            yield b"," * (annotation_count > 1) + _encode_json(entry) + b"\n"
    yield b'],"images":' + _encode_json(images) + b",\n"
    yield b'"categories":' + _encode_json([{"id": 1, "name": CLASS_NAME}]) + b',"licenses":[],\n'
    yield b'"info":{"description":' + _encode_json(dataset.describe_labels()) + b",\n"


def _describe_polygons(polygons: Sequence[np.ndarray]) -> dict[str, Any]:
    return {
        "segmentation": [points.astype(float).round(2).ravel().tolist() for points in polygons],
        "area": round(sum(cv2.contourArea(points.astype(np.float32)) for points in polygons), 2),
    }


def _encode_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def is_export(path: Path) -> bool:
    """Returns whether the file is as `write` left it. Corrected labels are never replaced."""
    if read_header(path, len(_HEADER)) != _HEADER:
        return False
    checksum = 0
    with path.open("rb") as file:
        for line in file:
            if match := _FOOTER.fullmatch(line):
                return int(match[1]) == checksum and not file.read(1)
            checksum = compute_checksum([line], checksum)
    return False
