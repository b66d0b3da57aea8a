"""The cache's files. A missing, damaged or unwritable one costs only time."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import platformdirs
import safetensors.numpy

from proposal_jax.caching import keys
from proposal_jax.utils import files

FILE_PREFIX = "proposal_jax_"
"""Is in the name of every entry, and of every executable that JAX compiles from one."""

MAX_CACHE_BYTES = 2**30
_CHECKSUM_BYTES = 4
_METADATA_NAME = "metadata"


class Entry(NamedTuple):
    """JSON data and arrays."""

    metadata: dict[str, Any]
    arrays: Sequence[np.ndarray] = ()


def get_default_directory() -> Path:
    """Returns the user's cache directory for this package."""
    return platformdirs.user_cache_path("proposal_jax", appauthor=False)


def get_directory() -> Path | None:
    """Returns the directory of JAX's persistent cache, or None if that is disabled or remote."""
    directory = jax.config.jax_compilation_cache_dir
    is_enabled = directory and jax.config.jax_enable_compilation_cache
    return Path(directory) if is_enabled and "://" not in str(directory) else None


def read_entry(key: str) -> Entry | None:
    """Returns the entry with this `key`, or None if it is missing or damaged."""
    if (path := _get_path(key)) is None:
        return None
    try:
        with files.open_regular_file(path) as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(key, content):
        return None
    mark_used(path)
    arrays = safetensors.numpy.load(content)
    metadata = json.loads(arrays.pop(_METADATA_NAME).tobytes())
    return Entry(metadata, [arrays[str(index)] for index in range(len(arrays))])


def write_entry(key: str, entry: Entry) -> None:
    """Writes `entry` atomically if possible, and evicts others beyond `MAX_CACHE_BYTES`."""
    if (path := _get_path(key)) is None:
        return
    arrays = {str(index): np.asarray(array, order="C") for index, array in enumerate(entry.arrays)}
    arrays[_METADATA_NAME] = np.frombuffer(json.dumps(entry.metadata).encode(), np.uint8)
    content = safetensors.numpy.save(arrays)
    with contextlib.suppress(OSError):  # a full or read-only disk, or a concurrent writer
        if keys.is_installation_unchanged():
            with files.write_atomically(path) as staged_path:
                staged_path.write_bytes(_compute_checksum(key, content) + content)
            _evict_files(path.parent)


def mark_used(path: Path) -> None:
    """Makes `path` the last file to be evicted."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _get_path(key: str) -> Path | None:
    directory = get_directory()
    return directory and directory / f"{FILE_PREFIX}{key}.entry"


def _compute_checksum(key: str, content: bytes) -> bytes:
    return files.compute_checksum([key.encode(), content]).to_bytes(_CHECKSUM_BYTES)


def _evict_files(directory: Path) -> None:
    """Deletes the least recently used files. Other programs may share a configured `directory`."""
    patterns = [f"{FILE_PREFIX}*.entry", f".{FILE_PREFIX}*.staging/*/*.entry"]
    patterns.append("*-cache" if directory == get_default_directory() else f"*{FILE_PREFIX}*-cache")
    statuses = {}
    for path in (path for pattern in patterns for path in directory.glob(pattern)):
        with contextlib.suppress(FileNotFoundError):
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
