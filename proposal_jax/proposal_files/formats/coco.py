"""COCO's list of results, as pycocotools reads it."""

import array
import collections
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from proposal_jax.core.proposals import Proposals
from proposal_jax.data.annotations import parse_image_size
from proposal_jax.data.coco import format_id
from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats.keys import (
    FormatKeys,
    Key,
    SourceMetadata,
    get_id_keys,
    get_integer_keys,
)
from proposal_jax.proposal_files.records import (
    ImageKey,
    ImageRecord,
    ProposalDataset,
    SavedProposals,
    break_score_ties,
    sort_by_score,
)
from proposal_jax.utils.files import read_header

_SIGNATURE = re.compile(rb'\[\n(\]\n$|\{"image_id":.+,"category_id":.+,"bbox":\[\d+\.\d\d,)')


def get_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns a COCO source's ids with their original JSON types, and otherwise integers."""
    if source["kind"] != "coco":
        return get_integer_keys(images, source)
    # Files in format 1 need not record the types; their ids are then all text or all integers.
    are_integers = all(re.fullmatch("0|-?[1-9][0-9]*", image.id) for image in images)
    text_ids = source.get("text_ids", [] if are_integers else "all")
    if text_ids == "all":
        return get_id_keys(images, source)
    text_ids = set(text_ids)
    return FormatKeys(
        [image.id if image.id in text_ids else json.loads(image.id) for image in images]
    )


def write(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes one result per line, streaming by image, with a precision of 0.01 pixels."""
    category_id = dataset.metadata["source"].get("category_id", 1)
    separator = "\n"
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write("[")
        for key, record in zip(keys, dataset.iterate_records(), strict=True):
            if len(record.proposals):
                file.write(separator + _format_results(record, key, category_id))
                separator = ",\n"
        file.write("\n]\n")


def _format_results(record: ImageRecord, key: Key, category_id: Key) -> str:
    """Formats all results of an image with one `%` operation, which is faster than `json`."""
    proposals = record.proposals
    id_members = _format_members(image_id=key, category_id=category_id)
    members = id_members + ',"bbox":[%.2f,%.2f,%.2f,%.2f],"score":%.9g'
    # Ids that come from file names need not be a data set's, so evaluation pairs by these.
    image_members = _format_members(image_file=record.name.file, image_size=record.size)
    templates = [f"{{{members},{image_members}}}", *[f"{{{members}}}"] * (len(proposals) - 1)]
    corners = np.floor(proposals.boxes.astype(float) * 100 + 0.5) / 100
    columns = corners[:, :2], corners[:, 2:] - corners[:, :2], break_score_ties(proposals.scores)
    return ",\n".join(templates) % tuple(np.column_stack(columns).ravel().tolist())


def _format_members(**members: object) -> str:
    """Returns the members of a JSON object, without braces, and escaped for a `%` template."""
    return json.dumps(members, separators=(",", ":"))[1:-1].replace("%", "%%")


def is_export(path: Path) -> bool:
    """Returns whether `path` has the exact layout that `write` gives."""
    return bool(_SIGNATURE.match(read_header(path, 4096)))


def is_json_file(path: Path) -> bool:
    """Returns whether `path` has the extension `.json`. COCO results have no signature."""
    return path.suffix.lower() == ".json"


def read(path: Path) -> SavedProposals:
    """Reads a list of results, or a data set. Boxes without a score keep their order."""
    values_by_id: dict[str, array.array] = collections.defaultdict(lambda: array.array("d"))
    images: dict[str, tuple[str, tuple[int, int]]] = {}

    def consume_result(entry: dict[str, Any]) -> dict[str, Any] | None:
        """Moves a result into `values_by_id`, as millions of dicts would take gigabytes."""
        if "bbox" not in entry:
            return entry
        if len(entry["bbox"]) != 4:
            raise ValueError(f"bbox must be four numbers, not {entry['bbox']!r}")
        image_id = format_id(entry["image_id"])
        values_by_id[image_id].extend(map(float, [*entry["bbox"], entry.get("score", math.nan)]))
        if "image_file" in entry:
            height, width = map(int, entry["image_size"])
            images[image_id] = str(entry["image_file"]), (height, width)
        return None

    try:
        content = json.loads(path.read_bytes(), object_hook=consume_result)
        if isinstance(content, dict) and "annotations" in content:
            for image in content["images"]:
                values_by_id.setdefault(image_id := format_id(image["id"]), array.array("d"))
                if size := parse_image_size(image.get("height"), image.get("width")):
                    images[image_id] = str(image["file_name"]).replace("\\", "/"), size
            content = content["annotations"]
        if not isinstance(content, list) or any(entry is not None for entry in content):
            raise ValueError("expected a list of results that all have a bbox")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: cannot read the proposals: {format_error(error)}") from error
    ids = list(values_by_id)

    def read_proposals(index: int) -> Proposals:
        rows = np.frombuffer(values_by_id[ids[index]]).reshape(-1, 5)
        return sort_by_score(np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]), rows[:, 4])

    if len(images) < len(ids):
        return SavedProposals(len(ids), read_proposals, ids)
    files = [images[image_id][0] for image_id in ids]
    sizes = [images[image_id][1] for image_id in ids]
    return SavedProposals(len(ids), read_proposals, ids, files, sizes)
