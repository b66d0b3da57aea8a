"""A YOLO data set without its images: `labels/<stem>.txt` and `data.yaml`."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from proposal_jax.core.proposals import Proposals
from proposal_jax.data.yolo import index_label_files, read_labels
from proposal_jax.inference.masks import Polygon
from proposal_jax.proposal_files.formats.keys import (
    CLASS_NAME,
    FormatKeys,
    Key,
    SourceMetadata,
    get_id_keys,
    get_stem_keys,
)
from proposal_jax.proposal_files.records import (
    ImageKey,
    ProposalDataset,
    SavedProposals,
    sort_by_score,
)
from proposal_jax.utils.files import compute_checksum, compute_path_checksum

_SIGNATURE = re.compile(rb"# proposal_jax crc32: (\d+)\n(.*)", re.DOTALL)


def get_keys(images: Sequence[ImageKey], source: SourceMetadata) -> FormatKeys:
    """Returns a directory's relative paths, which YOLO mirrors in `labels`, or else the stems."""
    is_relative = all(
        not {"", ".."} & set(re.split(r"[/\\]", image.id)) and ":" not in image.id
        for image in images
    )
    mirrors_paths = source["kind"] in ("folder", "yolo") and is_relative
    return (get_id_keys if mirrors_paths else get_stem_keys)(images, source)


def write(dataset: ProposalDataset, keys: Sequence[Key], directory: Path) -> None:
    """Writes one line per box, best first: a center and a size, or with masks a polygon."""
    import yaml

    (directory / "labels").mkdir(parents=True)
    for key, (record, outlines) in zip(keys, dataset.iterate_outlines(), strict=True):
        corners = record.proposals.boxes.astype(float).reshape(-1, 2, 2)
        shapes = (
            np.stack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]], axis=1)
            if outlines is None
            else [_join_polygons(polygons) for polygons in outlines]
        )
        path = directory / "labels" / PurePosixPath(f"{key}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Exclusive creation detects keys that collide on a case-insensitive file system.
        with path.open("x", encoding="ascii", newline="\n") as file:
            for points in shapes:
                values = (points / record.size[::-1]).clip(0, 1).ravel().tolist()
                file.write("0" + " %.6f" * len(values) % tuple(values) + "\n")
    config = {"train": "images", "val": "images", "nc": 1, "names": {0: CLASS_NAME}}
    content = yaml.safe_dump(
        config | {"description": dataset.describe_labels()}, sort_keys=False
    ).encode()
    signature = f"# proposal_jax crc32: {_compute_export_checksum(directory, content)}\n"
    (directory / "data.yaml").write_bytes(signature.encode() + content)


def _join_polygons(polygons: Sequence[Polygon]) -> Polygon:
    """Returns one polygon, in which the parts are linked by edges that enclose no area."""
    joined, *parts = polygons
    for part in parts:
        distances = np.square(joined[:, None] - part[None]).sum(axis=2)
        index, start = divmod(int(distances.argmin()), len(part))
        joined = np.concatenate(
            [joined[: index + 1], part[start:], part[: start + 1], joined[index:]]
        )
    return joined


def _compute_export_checksum(directory: Path, config: bytes) -> int:
    return compute_checksum([config], compute_path_checksum(directory / "labels"))


def is_export(directory: Path) -> bool:
    """Returns whether `directory` is as `write` left it. Corrected labels are never replaced."""
    match = _SIGNATURE.fullmatch((directory / "data.yaml").read_bytes())
    return (
        match is not None
        and {path.name for path in directory.iterdir()} == {"data.yaml", "labels"}
        and int(match[1]) == _compute_export_checksum(directory, match[2])
    )


def has_label_files(directory: Path) -> bool:
    """Returns whether `directory` has any text file that could hold labels."""
    return bool(index_label_files(directory))


def read(directory: Path) -> SavedProposals:
    """Opens any tool's labels or predictions. Their boxes are in fractions of the image."""
    paths = index_label_files(directory)
    ids = list(paths)

    def read_proposals(row: int) -> Proposals:
        labels = read_labels(paths[ids[row]])
        return sort_by_score(labels.boxes, labels.scores)

    return SavedProposals(len(ids), read_proposals, ids, is_normalized=True)
