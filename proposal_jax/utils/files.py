"""Shared file access: checksums, run comparison, the replacement rule and the atomic write."""

import contextlib
import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np

from proposal_jax.errors import InputError

PathLike = str | os.PathLike
FileIdentity = tuple[int, int]  # device and inode

_BLOCK_BYTES = 2**18
_STAGED_NAME = "staged"
_BACKUP_NAME = "backup"
_MAX_VALUE_LENGTH = 200  # in characters, of a value in an error message
_UNSET = object()


class OutputKind(NamedTuple):
    """A kind of output, such as a model directory or a proposal file in one format.

    Attributes:
        description: a noun phrase for error messages, such as "a model directory".
        matches: whether an existing path holds such an output and nothing else. An exception
            counts as False.
        is_directory: whether the output is a directory rather than a regular file.
    """

    description: str
    matches: Callable[[Path], bool]
    is_directory: bool = False


def open_regular_file(path: PathLike) -> BinaryIO:
    """Opens `path` for reading. Raises `OSError` for a FIFO or a device, which could block."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
        raise OSError(None, "not a regular file", os.fspath(path))
    return open(path, "rb")  # noqa: PTH123


def read_header(path: PathLike, byte_count: int) -> bytes:
    """Returns the first `byte_count` bytes of a regular file."""
    with open_regular_file(path) as file:
        return file.read(byte_count)


def compute_checksum(parts: Iterable[bytes], initial: int = 0) -> int:
    """Returns the CRC-32 of the concatenated `parts`, continuing from `initial`."""
    checksum = initial
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def compute_tree_checksum(tree: object) -> int:
    """Returns the CRC-32 of the arrays and random keys in a pytree."""

    def serialize_leaf(leaf: jax.Array) -> bytes:
        is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return compute_checksum(map(serialize_leaf, jax.tree.leaves(tree)))


def compute_json_checksum(value: object) -> int:
    """Returns the CRC-32 of a JSON-serializable `value`, independent of key order."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def compute_path_checksum(path: PathLike) -> int:
    """Returns the CRC-32 of a file's content, or of the names and contents under a directory."""
    if os.path.isdir(path):  # noqa: PTH112
        children = sorted(Path(path).iterdir())
        return compute_checksum(
            os.fsencode(child.name) + compute_path_checksum(child).to_bytes(4) for child in children
        )
    with open_regular_file(path) as file:
        return compute_checksum(iter(lambda: file.read(_BLOCK_BYTES), b""))


def describe_difference(
    stored: Mapping[str, object], requested: Mapping[str, object], subject: str = "the stored run"
) -> str | None:
    """Compares the configurations of two runs by their JSON values.

    Args:
        stored: the configuration that `subject` was written with.
        requested: the configuration of the current run.
        subject: a noun phrase for the stored result, such as "the journal".

    Returns:
        None if they are equal. Otherwise a message that names the first differing parameter and
        both values: `settings.kappa is 2.0, but the journal was written with 1.5`.
    """
    stored, requested = json.loads(json.dumps([dict(stored), dict(requested)]))
    for name, stored_value, requested_value in _iterate_differences(stored, requested):
        return (
            f"{name} is {_format_value(requested_value)}, but {subject} was written with "
            f"{_format_value(stored_value)}"
        )
    return None


def _iterate_differences(
    stored: Mapping[str, object], requested: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, object, object]]:
    """Yields the dotted name, stored value and requested value of every differing leaf."""
    for name in {**requested, **stored}:
        stored_value = stored.get(name, _UNSET)
        requested_value = requested.get(name, _UNSET)
        if isinstance(stored_value, dict) and isinstance(requested_value, dict):
            yield from _iterate_differences(stored_value, requested_value, f"{prefix}{name}.")
        elif stored_value != requested_value:
            yield prefix + name, stored_value, requested_value


def _format_value(value: object) -> str:
    text = "(unset)" if value is _UNSET else json.dumps(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def is_output_kind(path: PathLike, kind: OutputKind) -> bool:
    """Returns whether `path` exists and holds an output of this `kind`."""
    path = Path(path)
    if not (path.is_dir() if kind.is_directory else path.is_file()):
        return False
    try:
        return kind.matches(path)
    except Exception:  # parsers raise many types for content in another format
        return False


def identify_files(paths: Iterable[PathLike]) -> frozenset[FileIdentity]:
    """Returns the identities of those `paths` that exist. Links to one file share an identity."""
    statuses = (Path(path).stat() for path in paths if os.path.exists(path))  # noqa: PTH110
    return frozenset((status.st_dev, status.st_ino) for status in statuses)


def validate_output_path(
    path: PathLike, kind: OutputKind, overwrite: bool, inputs: Collection[FileIdentity] = ()
) -> None:
    """Applies the rule for what a writer may replace. Call it before the work that fills `path`.

    An existing path is replaced only if it is an output of the same `kind`, is none of the
    `inputs` (from `identify_files`), and `overwrite` is set. An empty directory may always
    receive a directory.

    Raises:
        InputError: if the rule protects `path`.
    """
    path = Path(path)
    restore_interrupted_write(path)
    if not path.exists():
        return
    if any(identity in inputs for identity in identify_files([path])):
        raise InputError(f"{path}: is also an input; choose another output")
    if path.samefile(Path.cwd()):
        raise InputError(f"{path}: is the working directory; choose another output")
    if kind.is_directory and path.is_dir() and not any(path.iterdir()):
        return
    if not is_output_kind(path, kind):
        raise InputError(
            f"{path}: exists and is not {kind.description}, so it is never replaced; "
            "choose another output"
        )
    if not overwrite:
        raise InputError(f"{path}: already exists; choose another output, or overwrite")


def get_staging_directory(path: PathLike) -> Path:
    """Returns the hidden directory of `write_atomically`. Only a kill leaves it behind."""
    path = Path(os.path.realpath(path))
    return path.with_name(f".{path.name}.staging")


def restore_interrupted_write(path: PathLike) -> None:
    """Moves the previous directory back to `path` if a writer was killed between two renames."""
    if not os.path.exists(path):  # noqa: PTH110
        for backup in get_staging_directory(path).glob(f"*/{_BACKUP_NAME}"):
            backup.rename(os.path.realpath(path))
            return


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, and renames it to `path` on success.

    `path` keeps its previous content until the new content is complete and on disk. The temporary
    path has the same suffix. A symbolic link is written through, and permissions are kept.
    """
    suffix = Path(path).suffix
    path = Path(os.path.realpath(path))
    staging_directory = get_staging_directory(path)
    restore_interrupted_write(path)
    staging_directory.mkdir(parents=True, exist_ok=True)
    stale_directories = list(staging_directory.iterdir())
    work_directory = Path(tempfile.mkdtemp(dir=staging_directory))
    try:
        # Renaming first makes a concurrent writer fail, rather than publish a half-deleted tree.
        for stale_directory in stale_directories:
            shutil.rmtree(stale_directory.rename(work_directory / "stale"))
        staged_path = work_directory / f"{_STAGED_NAME}{suffix}"
        yield staged_path
        _flush_to_disk(staged_path)
        if path.exists():
            shutil.copymode(path, staged_path)
            if staged_path.is_dir():  # a rename cannot replace a directory that has entries
                path.rename(work_directory / _BACKUP_NAME)
        staged_path.replace(path)
    finally:
        restore_interrupted_write(path)
        shutil.rmtree(work_directory, ignore_errors=True)
        with contextlib.suppress(OSError):
            staging_directory.rmdir()


def _flush_to_disk(path: Path) -> None:
    for file_path in path.rglob("*") if path.is_dir() else [path]:
        if file_path.is_file():
            with file_path.open("rb+") as file:
                os.fsync(file.fileno())
