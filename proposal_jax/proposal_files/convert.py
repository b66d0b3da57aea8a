"""Converts a file in the native format, or all shards of one, to any format."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from proposal_jax.core.filtering import BoxFilter
from proposal_jax.core.model import MAX_PROPOSALS
from proposal_jax.errors import InputError, validate_integer
from proposal_jax.proposal_files.formats.native import ProposalFile
from proposal_jax.proposal_files.formats.registry import export_proposals, validate_output
from proposal_jax.proposal_files.job import Shard
from proposal_jax.proposal_files.journal import Journal
from proposal_jax.proposal_files.masks import MaskExport
from proposal_jax.proposal_files.records import (
    RELEASE_KEYS,
    ImageProblem,
    ImageRecord,
    ProposalDataset,
)
from proposal_jax.utils.files import compute_json_checksum, describe_difference
from proposal_jax.utils.progress import Progress, no_progress

_SHARD_KEYS = "shard", "shard_sample"


def convert_proposals(
    inputs: Sequence[Path],
    output: Path,
    format: str,
    overwrite: bool = False,
    progress: Progress = no_progress,
    keep_journal: bool = False,
    *,
    box_filter: BoxFilter | None = None,
    max_proposals: int | None = None,
    masks: MaskExport | None = None,
) -> list[ImageProblem]:
    """Writes `output`, and returns the images' problems that `inputs` record.

    Args:
        keep_journal: let the same call replace `output` later, without `overwrite`.
        box_filter: applies to each image's stored proposals.
        max_proposals: how many of the best that pass it to keep. Default: all.
    """
    box_filter = box_filter or BoxFilter()
    is_filtered = bool(box_filter.active_limits) or max_proposals is not None
    if max_proposals is not None:
        validate_integer("max_proposals", max_proposals, 1, MAX_PROPOSALS)
    validate_output(format, output, overwrite=True, inputs=inputs)
    with contextlib.ExitStack() as stack:
        shards = _sort_shards([stack.enter_context(ProposalFile(path)) for path in inputs])
        indexes = [shard.read_index() for shard in shards]
        image_keys = [
            indexes[position % len(shards)][position // len(shards)][0]
            for position in range(sum(map(len, indexes)))
        ]
        problems: dict[str, ImageProblem] = {}  # by id, as a writer can iterate several times

        def iterate_records() -> Iterator[ImageRecord]:
            for position, image in progress(enumerate(image_keys), "Writing", len(image_keys)):
                record = shards[position % len(shards)].record(image.id)
                if record.problem:
                    is_unreadable = not any(record.size)
                    problems[image.id] = ImageProblem(image.file, record.problem, is_unreadable)
                if is_filtered and len(record.proposals):
                    proposals = record.proposals.apply_filter(box_filter, max_proposals)
                    record = record._replace(proposals=proposals)
                yield record

        metadata = {key: value for key, value in shards[0].about.items() if key not in _SHARD_KEYS}
        if max_proposals is not None:
            metadata["max_proposals"] = min(metadata["max_proposals"], max_proposals)
        if limits := box_filter.active_limits:
            metadata["later_filters"] = [*metadata.get("later_filters", []), limits]
        dataset = ProposalDataset(metadata, image_keys, iterate_records)
        job_checksum = compute_json_checksum([metadata, format])
        output.parent.mkdir(parents=True, exist_ok=True)
        with Journal(output) as journal:
            export_proposals(
                masks.attach_masks(dataset) if masks else dataset,
                format,
                output,
                overwrite or job_checksum in journal.find_output_writers(),
                lambda staged_path: journal.register_output(staged_path, job_checksum),
            )
            if not keep_journal:
                journal.unregister_outputs()
    return list(problems.values())


def _get_shard(file: ProposalFile) -> Shard:
    return Shard(*file.about.get("shard", (0, 1)))


def _get_run_config(file: ProposalFile) -> dict[str, Any]:
    """Returns the metadata that all shards of one job have in common."""
    # Releases with the same results version give the same boxes.
    ignored_keys = (*_SHARD_KEYS, *RELEASE_KEYS) if "results_version" in file.about else _SHARD_KEYS
    config = {key: value for key, value in file.about.items() if key not in ignored_keys}
    return config | {"shards": _get_shard(file).total}


def _sort_shards(files: Sequence[ProposalFile]) -> list[ProposalFile]:
    """Returns `files` by rank. They must be one complete file, or every shard of one job once."""
    first = files[0]
    files_by_rank: dict[int, ProposalFile] = {}
    checksums_by_id: dict[str, int] = {}
    for file in files:
        if difference := describe_difference(
            _get_run_config(first), _get_run_config(file), first.path.name
        ):
            raise InputError(f"{file.path}: {difference}")
        for image_id, checksum in file.about.get("shard_sample", {}).items():
            if checksums_by_id.setdefault(image_id, checksum) != checksum:
                raise InputError(
                    f"{file.path}: is from another data set than an earlier shard; "
                    f"the content of image {image_id!r} differs"
                )
        if (duplicate := files_by_rank.setdefault(_get_shard(file).rank, file)) is not file:
            raise InputError(f"{file.path}: is the same shard as {duplicate.path.name}")
    total = _get_shard(first).total
    if missing_ranks := [str(rank) for rank in range(total) if rank not in files_by_rank]:
        raise InputError(
            f"{first.path}: shard {', '.join(missing_ranks)} of its {total} is missing"
        )
    return [files_by_rank[rank] for rank in range(total)]
