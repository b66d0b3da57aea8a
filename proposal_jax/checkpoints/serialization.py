"""Converts a `Checkpoint` to and from its two stored parts: JSON metadata and orbax arrays."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from proposal_jax.checkpoints import migrations
from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.core.model import validate_model_working_size
from proposal_jax.errors import InputError, format_error
from proposal_jax.utils.files import compute_checksum

if TYPE_CHECKING:
    import orbax.checkpoint as ocp


@contextlib.contextmanager
def open_array_handler() -> Iterator["ocp.PyTreeCheckpointHandler"]:
    """Yields a handler that writes a directory per array: OCDBT fails on paths with brackets."""
    import orbax.checkpoint as ocp  # slow to import, and a cached command does not need it

    def is_relevant(record: logging.LogRecord) -> bool:
        return "merge of OCDBT" not in str(record.msg)

    logging.getLogger("absl").addFilter(is_relevant)
    try:
        yield ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    finally:
        logging.getLogger("absl").removeFilter(is_relevant)


@contextlib.contextmanager
def open_checkpointer() -> Iterator["ocp.Checkpointer"]:
    """Yields a synchronous checkpointer that uses `open_array_handler`."""
    import orbax.checkpoint as ocp

    with open_array_handler() as handler, ocp.Checkpointer(handler) as checkpointer:
        yield checkpointer


def _compute_array_checksums(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The store reads a missing file as zeros, which only a checksum detects."""
    return {name: compute_checksum([array.tobytes()]) for name, array in arrays.items()}


def build_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the JSON part of `checkpoint`, in the current format version."""
    return {
        "format_version": migrations.FORMAT_VERSION,
        "family": checkpoint.family,
        "trained_on": checkpoint.trained_on,
        "settings": checkpoint.settings,
        "crc32": _compute_array_checksums(checkpoint.arrays),
    } | ({"working_size": checkpoint.working_size} if checkpoint.working_size else {})


def read_checkpoint(
    metadata_path: Path, arrays_path: Path, restore_arrays: Callable[[], dict[str, np.ndarray]]
) -> Checkpoint:
    """Returns a checkpoint, verified under its stored names and then migrated.

    Args:
        metadata_path: the JSON file with the result of `build_metadata`.
        arrays_path: the location of the arrays, for error messages.
        restore_arrays: reads the arrays.

    Raises:
        InputError: if either part is missing or damaged, or has a newer format version.
    """
    try:
        metadata = json.loads(metadata_path.read_bytes())
        version = metadata["format_version"]
        migrations.validate_format_version(version, migrations.CHECKPOINT_MIGRATIONS)
        family = str(metadata["family"])
        settings = dict(metadata["settings"])
        trained_on = metadata["trained_on"]
        working_size = metadata.get("working_size")
        validate_model_working_size(working_size)
        expected_checksums = dict(metadata["crc32"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        message = f"{metadata_path}: cannot read the model: {format_error(error)}"
        raise InputError(message) from error
    damage_error = InputError(f"{arrays_path}: the model's arrays are missing or damaged")
    try:
        arrays = restore_arrays()
    except Exception as error:  # orbax and tensorstore raise plain Exception, among others
        raise damage_error from error
    if _compute_array_checksums(arrays) != expected_checksums:
        raise damage_error
    checkpoint = Checkpoint(family, settings, trained_on, arrays, working_size)
    return migrations.apply_migrations(checkpoint, version, migrations.CHECKPOINT_MIGRATIONS)
