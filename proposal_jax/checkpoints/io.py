"""Saves and restores a model directory: `model.json` has the metadata, and orbax the arrays."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.serialization import (
    build_metadata,
    open_checkpointer,
    read_checkpoint,
)
from proposal_jax.errors import InputError
from proposal_jax.utils import files
from proposal_jax.utils.files import PathLike

METADATA_FILE = "model.json"
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
_ARRAYS_DIRECTORY = "arrays"


def _is_model_directory(directory: Path) -> bool:
    names = {path.name for path in directory.iterdir()}
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    has_only_model_files = names <= {METADATA_FILE, _ARRAYS_DIRECTORY}
    return has_only_model_files and {"format_version", "family"} <= metadata.keys()


def validate_model_output(directory: PathLike, overwrite: bool) -> None:
    """Raises the error that `save_checkpoint` would, so that it comes before training."""
    kind = files.OutputKind("a model directory", _is_model_directory, is_directory=True)
    files.validate_output_path(directory, kind, overwrite)
    Path(directory).parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=Path(directory).parent).close()


def save_checkpoint(checkpoint: Checkpoint, directory: PathLike, overwrite: bool = False) -> None:
    """Writes a model directory atomically."""
    validate_model_output(directory, overwrite)
    with files.write_atomically(directory) as staged_directory:
        staged_directory.mkdir()
        arrays_path = staged_directory / _ARRAYS_DIRECTORY
        with open_checkpointer() as checkpointer:
            checkpointer.save(arrays_path, checkpoint.arrays)
        # orbax writes the absolute path into this marker, which a published model must not reveal.
        (arrays_path / "commit_success.txt").write_text("saved\n", encoding="utf-8")
        text = json.dumps(build_metadata(checkpoint), indent=2) + "\n"
        (staged_directory / METADATA_FILE).write_text(text, encoding="utf-8")


def restore_checkpoint(directory: PathLike) -> Checkpoint:
    """Returns what `save_checkpoint` wrote in this or an earlier release, in the current format."""
    arrays_path = Path(directory, _ARRAYS_DIRECTORY)

    def restore_arrays() -> dict[str, np.ndarray]:
        with open_checkpointer() as checkpointer:
            return checkpointer.restore(arrays_path.resolve())

    return read_checkpoint(Path(directory, METADATA_FILE), arrays_path, restore_arrays)


def fingerprint_model_directory(directory: Path) -> tuple[bytes, int]:
    """Returns a model's metadata, which has each array's checksum, and that of the stored files."""
    with files.open_regular_file(directory / METADATA_FILE) as file:
        return file.read(), files.compute_path_checksum(directory / _ARRAYS_DIRECTORY)


def resolve_model_directory(
    name_or_path: object, shipped_directories: Mapping[str, Path], kind: str
) -> Path:
    """Returns the absolute directory of a model. `kind` describes the names, for errors."""
    path = name_or_path
    if isinstance(path, str):
        path = shipped_directories.get(path, path)
    if isinstance(path, str | os.PathLike):
        files.restore_interrupted_write(path)
    if not isinstance(path, str | os.PathLike) or not Path(path).is_dir():
        names = ", ".join(shipped_directories)
        raise InputError(f"{path}: neither a model directory nor a {kind} ({names})")
    if not Path(path, METADATA_FILE).is_file():
        raise InputError(f"{path}: not a model directory: it has no {METADATA_FILE}")
    return Path(path).resolve()
