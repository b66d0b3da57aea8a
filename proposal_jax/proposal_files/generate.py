"""Computes the proposal file of a data set, in a job that can be stopped and resumed."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from proposal_jax.core.proposals import Proposals
from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.data.images import ImageError, open_reduced_image
from proposal_jax.data.validation import describe_size_mismatch
from proposal_jax.errors import InputError
from proposal_jax.inference.runner import Runner
from proposal_jax.inference.tiling import View, read_views
from proposal_jax.proposal_files import safeguards
from proposal_jax.proposal_files.formats import native
from proposal_jax.proposal_files.formats.registry import (
    NATIVE_FORMAT,
    build_keys,
    export_proposals,
    validate_output,
)
from proposal_jax.proposal_files.job import Job, Shard
from proposal_jax.proposal_files.journal import FileFingerprint, Journal, compute_fingerprint
from proposal_jax.proposal_files.masks import MaskExport
from proposal_jax.proposal_files.records import (
    RELEASE_KEYS,
    ImageKey,
    ImageProblem,
    ImageRecord,
    ProposalDataset,
)
from proposal_jax.utils import files, parallel
from proposal_jax.utils.progress import Progress, no_progress

_EMPTY_PROPOSALS = Proposals(np.zeros((0, 4), np.float32), np.zeros(0, np.float32))
_SHARD_SAMPLE_COUNT = 32


class _Target(NamedTuple):
    """The file that one process writes: the output, or one shard of it."""

    path: Path
    format: str
    entries: Sequence[ImageEntry]
    metadata: dict[str, Any]
    run_config: dict[str, Any]  # the part of `metadata` that determines an image's proposals
    masks: MaskExport | None

    @property
    def job_checksum(self) -> int:
        """Identifies this job among the writers that the journal registers."""
        return files.compute_json_checksum([self.run_config, self.format])


class _ResumeState(NamedTuple):
    """The work that earlier runs left."""

    pending_entries: list[ImageEntry]
    journal_ids: set[str]  # the images with a row in the journal
    saved_ids: set[str]  # the images with proposals in the journal or the existing output
    can_replace: bool  # whether the job may replace the existing output


class _ReadFailure(NamedTuple):
    cause: str
    is_inaccessible: bool  # as opposed to a file that opens but does not decode


class _DecodedImage(NamedTuple):
    fingerprint: FileFingerprint
    views: list[View]


class _ImageResult(NamedTuple):
    fingerprint: FileFingerprint
    row: native.Row


def generate_proposals(
    job: Job,
    output: Path,
    format: str,
    *,
    shard: Shard | None = None,
    overwrite: bool = False,
    keep_journal: bool = False,
    batch_size: int | None = None,
    progress: Progress = no_progress,
) -> list[ImageProblem]:
    """Writes `output`, or one shard of it in the native format, and returns the images' problems.

    The journal is kept while any image is unreadable, so that the same call can complete `output`.

    Args:
        keep_journal: always keep it, so that the same call verifies and rewrites the shard.
    """
    target = _create_target(job, output, format)
    if shard:
        validate_output(format, output, overwrite or Journal.get_path(output).exists())
        target = _select_shard(target, shard)
    validate_output(target.format, target.path, overwrite=True)
    runner = Runner(job.model, batch_size, job.box_filter, image_count=len(target.entries))

    target.path.parent.mkdir(parents=True, exist_ok=True)
    with Journal(target.path) as journal:
        state = _resume_journal(journal, target, job.source, overwrite)
        completed_count = len(target.entries) - len(state.pending_entries)
        title = f"Proposing ({completed_count:,} done before)" if completed_count else "Proposing"
        results = _compute_results(job, runner, state.pending_entries)
        failures = _save_results(journal, progress(results, title, len(state.pending_entries)))
        _validate_failures(target, failures, state.saved_ids)
        problems = _export_journal(journal, target, failures, state.can_replace, progress)
        exported_ids = {entry.id for entry in target.entries} - set(failures)
        journal.discard_rows(state.journal_ids - exported_ids)
        if not failures and not keep_journal:
            journal.mark_finished()
    return problems


def _get_image_key(entry: ImageEntry) -> ImageKey:
    return ImageKey(entry.id, entry.file)


def _create_target(job: Job, output: Path, format: str) -> _Target:
    """Raises `InputError` if `format` cannot hold the job's images."""
    entries = job.source.entries
    job_metadata = job.get_metadata()
    ids_checksum = native.compute_ids_checksum(entry.id for entry in entries)
    source_metadata = job.source.metadata | {"images": len(entries), "ids_crc32": ids_checksum}
    metadata = job_metadata | {"source": source_metadata}
    image_keys = [_get_image_key(entry) for entry in entries]
    build_keys(NATIVE_FORMAT, image_keys, metadata)  # the journal also needs unique ids
    build_keys(format, image_keys, metadata)
    run_config = {key: value for key, value in job_metadata.items() if key not in RELEASE_KEYS}
    return _Target(output, format, entries, metadata, run_config, job.get_mask_export())


def _select_shard(target: _Target, shard: Shard) -> _Target:
    shard_metadata = {"shard": list(shard), "shard_sample": _sample_checksums(target.entries)}
    return target._replace(
        path=shard.get_path(target.path),
        format=NATIVE_FORMAT,
        masks=None,
        entries=target.entries[shard.rank :: shard.total],
        metadata=target.metadata | shard_metadata,
    )


def _sample_checksums(entries: Sequence[ImageEntry]) -> dict[str, int]:
    """Returns the checksums of a sample of images, by which `merge` distinguishes data sets.

    Unreadable images are omitted, so that repairing one does not invalidate the other shards.
    """

    def compute_image_checksum(entry: ImageEntry) -> tuple[str, int] | None:
        try:
            with open_reduced_image(entry.path, lambda size: 1):
                return entry.id, files.compute_path_checksum(entry.path)
        except ImageError:
            return None

    sample = entries[:: math.ceil(len(entries) / _SHARD_SAMPLE_COUNT)]
    return dict(filter(None, parallel.map_in_parallel(compute_image_checksum, sample)))


def _resume_journal(
    journal: Journal, target: _Target, source: ImageSource, overwrite: bool
) -> _ResumeState:
    """Finds the images to compute. Raises `InputError` if the run would lose saved proposals."""
    output_writers = journal.find_output_writers()
    journal_ids = journal.read_ids()
    saved_ids = set(journal_ids)
    if not output_writers:  # any existing output is independent of this journal
        validate_output(target.format, target.path, overwrite)
        saved_ids |= safeguards.list_saved_ids(target.path, target.entries)
    missing_entries = (entry for entry in target.entries if not os.path.exists(entry.path))  # noqa: PTH110
    safeguards.validate_unreadable_images(target.path, missing_entries, saved_ids)
    safeguards.validate_vacant_directories(target.path, source, saved_ids)

    journal.begin_run(target.run_config, overwrite)
    current_ids = {entry.id for entry in target.entries if journal.is_current(entry.id, entry.path)}
    # A job may replace its incomplete output, if the new output keeps all of those results.
    is_resumed = target.job_checksum in output_writers and journal_ids <= current_ids
    can_replace = overwrite or is_resumed
    validate_output(target.format, target.path, can_replace)
    pending_entries = [entry for entry in target.entries if entry.id not in current_ids]
    return _ResumeState(pending_entries, journal_ids, saved_ids, can_replace)


def _decode_image(job: Job, entry: ImageEntry) -> _DecodedImage | _ReadFailure:
    fingerprint = compute_fingerprint(entry.path)  # before decoding, to detect a later change
    try:
        views = read_views(job.model, entry.path, exif=job.exif)
    except ImageError as error:
        return _ReadFailure(error.cause, is_inaccessible=fingerprint is None)
    if fingerprint is None:
        return _ReadFailure("changed while being read", is_inaccessible=True)
    return _DecodedImage(fingerprint, views)


def _compute_results(
    job: Job, runner: Runner, entries: Iterable[ImageEntry]
) -> Iterator[tuple[ImageEntry, _ImageResult | _ReadFailure]]:
    """Yields every entry with its result, in order."""

    def run_batch(
        batch: Sequence[ImageEntry], images: list[_DecodedImage | _ReadFailure]
    ) -> list[tuple[ImageEntry, _ImageResult | _ReadFailure]]:
        views = [image.views for image in images if isinstance(image, _DecodedImage)]
        proposals = iter(runner(views))

        def build_result(entry: ImageEntry, image: _DecodedImage) -> _ImageResult:
            size = image.views[0].image_size
            record = ImageRecord(_get_image_key(entry), size, "", next(proposals))
            return _ImageResult(image.fingerprint, native.encode_row(record))

        return [
            (entry, build_result(entry, image) if isinstance(image, _DecodedImage) else image)
            for entry, image in zip(batch, images, strict=True)
        ]

    batches = itertools.batched(entries, runner.batch_size)
    return itertools.chain.from_iterable(
        parallel.map_batches_in_parallel(
            functools.partial(_decode_image, job), run_batch, batches, runner.worker_count
        )
    )


def _save_results(
    journal: Journal, results: Iterable[tuple[ImageEntry, _ImageResult | _ReadFailure]]
) -> dict[str, _ReadFailure]:
    """Adds the successful results to `journal`, and returns the failures by image id."""
    failures = {}
    for entry, result in results:
        if isinstance(result, _ReadFailure):
            failures[entry.id] = result
        else:
            journal.add_row(result.fingerprint, result.row)
    journal.commit()
    return failures


def _validate_failures(
    target: _Target, failures: Mapping[str, _ReadFailure], saved_ids: set[str]
) -> None:
    """A corrupt image may replace its saved proposals, unless every image failed."""
    entries = [entry for entry in target.entries if entry.id in failures]
    if len(entries) < len(target.entries):
        entries = [entry for entry in entries if failures[entry.id].is_inaccessible]
    safeguards.validate_unreadable_images(target.path, entries, saved_ids)


def _build_record(journal: Journal, entry: ImageEntry, failure: _ReadFailure | None) -> ImageRecord:
    if failure:
        return ImageRecord(_get_image_key(entry), (0, 0), failure.cause, _EMPTY_PROPOSALS)
    record = journal.read_record(entry.id)._replace(name=_get_image_key(entry))
    if entry.size is not None and entry.size != record.size:
        return record._replace(problem=describe_size_mismatch(record.size, entry.size))
    return record


def _export_journal(
    journal: Journal,
    target: _Target,
    failures: Mapping[str, _ReadFailure],
    overwrite: bool,
    progress: Progress,
) -> list[ImageProblem]:
    """Writes `target` from the journal's rows, and returns the images' problems."""
    problems: dict[str, ImageProblem] = {}  # by id, as a writer can iterate several times

    def iterate_records() -> Iterator[ImageRecord]:
        for entry in progress(target.entries, "Writing", len(target.entries)):
            record = _build_record(journal, entry, failures.get(entry.id))
            if record.problem:
                problems[entry.id] = ImageProblem(entry.path, record.problem, entry.id in failures)
            yield record

    image_keys = [_get_image_key(entry) for entry in target.entries]
    dataset = ProposalDataset(target.metadata, image_keys, iterate_records)
    try:
        export_proposals(
            target.masks.attach_masks(dataset) if target.masks else dataset,
            target.format,
            target.path,
            overwrite,
            lambda staged_path: journal.register_output(staged_path, target.job_checksum),
        )
    except InputError as error:
        raise InputError(f"{error}. The results are kept in {journal.path.name}") from error
    return list(problems.values())
