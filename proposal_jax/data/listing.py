"""Lists the files under a directory, and reads lists of files."""

import codecs
import collections
import mimetypes
import os
from pathlib import Path
from typing import NamedTuple

from proposal_jax.errors import InputError
from proposal_jax.utils.files import PathLike

_PROBE_BYTES = 4096


class Listing(NamedTuple):
    """Sorted paths relative to a directory, with forward slashes."""

    files: list[str]
    vacant_directories: list[str]  # empty directories and broken links, as after an unmount


def list_files(root: PathLike) -> Listing:
    """Lists everything but directories and hidden names, following symbolic links.

    Each directory is visited once, under a path without links if it has one.
    """
    files: list[str] = []
    vacant_directories: list[str] = []
    visited: set[tuple[int, int]] = set()
    queue = collections.deque([(os.fspath(root), "")])
    while queue:
        directory, prefix = queue.popleft()
        status = os.stat(directory)  # noqa: PTH116
        if status.st_ino and (status.st_dev, status.st_ino) in visited:
            continue
        visited.add((status.st_dev, status.st_ino))
        with os.scandir(directory) as iterator:
            entries = [entry for entry in iterator if not entry.name.startswith(".")]
        if not entries:
            vacant_directories.append(prefix.removesuffix("/"))
        for entry in sorted(entries, key=lambda entry: entry.name):
            name = prefix + entry.name
            if entry.is_dir(follow_symlinks=False):
                queue.appendleft((entry.path, f"{name}/"))
            elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112
                queue.append((os.path.realpath(entry.path), f"{name}/"))
            else:
                files.append(name)
                if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
                    vacant_directories.append(name)
    return Listing(sorted(files), sorted(vacant_directories))


def read_lines(path: Path) -> list[str]:
    """Returns a UTF-8 list's entries, without blank lines or surrounding spaces and quotes."""
    with path.open("rb") as file:
        content = file.read(_PROBE_BYTES)
        if (mimetypes.guess_type(path)[0] or "").startswith("video/"):
            raise InputError(f"{path}: is a video; extract its frames to a directory of images")
        if b"\0" in content and not content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path}: is a binary file, not a UTF-8 list of images")
        content += file.read()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    lines = (line.strip() for line in text.splitlines())
    return [line[1:-1] if line[0] == line[-1] == '"' else line for line in lines if line.strip('"')]
