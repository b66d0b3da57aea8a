"""The native format: an SQLite file with one row per image. docs/formats.md describes it."""

import contextlib
import json
import os
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from proposal_jax.checkpoints.migrations import Migration, apply_migrations, validate_format_version
from proposal_jax.core.proposals import Proposals
from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats.keys import Key
from proposal_jax.proposal_files.records import (
    ImageKey,
    ImageRecord,
    ProposalDataset,
    SavedProposals,
)
from proposal_jax.utils.files import PathLike, compute_checksum, read_header

# Each step presents one version's tables as the next version's, through TEMP views of the same
# names. SQLite resolves those first, so a stored file is never modified.
FILE_MIGRATIONS: list[Migration[sqlite3.Connection]] = []
FORMAT_VERSION = len(FILE_MIGRATIONS) + 1
_APPLICATION_ID = int.from_bytes(b"PJAX")
_SQLITE_SIGNATURE = b"SQLite format 3"
COLUMNS = "id, file, height, width, problem, boxes"
COLUMN_TYPES = "id TEXT UNIQUE, file TEXT, height INTEGER, width INTEGER, problem TEXT, boxes BLOB"
_METADATA_POSITION = -1  # in the table `checksums`
_DECODING_ERRORS = ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError

Row = tuple[str, str, int, int, str, bytes]  # the values of `COLUMNS`


def encode_row(record: ImageRecord) -> Row:
    """Returns the row of `record`. A byte shuffle before zlib improves the compression ratio."""
    proposals = record.proposals
    values = np.column_stack([proposals.boxes, proposals.scores]).astype("<f4", order="C")
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    blob = compressor.compress(values.view(np.uint8).T.tobytes()) + compressor.flush()
    return *record.name, *record.size, record.problem, blob


def decode_row(row: Sequence[Any]) -> ImageRecord:
    """Returns the record that `encode_row` encoded."""
    image_id, file, height, width, problem, blob = row
    byte_planes = np.frombuffer(zlib.decompress(blob), np.uint8).reshape(20, -1)
    values = byte_planes.T.copy().view("<f4")
    image_size = (height, width) if height else None
    proposals = Proposals(values[:, :4].copy(), values[:, 4].copy(), image_size)
    return ImageRecord(ImageKey(image_id, file), (height, width), problem, proposals)


def compute_row_checksum(row: Sequence[Any], initial: int = 0) -> int:
    """Returns the CRC-32 of a row whose last column is a blob."""
    return compute_checksum([json.dumps(row[:-1]).encode(), row[-1]], initial)


def compute_ids_checksum(ids: Iterable[Key], initial: int = 0) -> int:
    """Returns the CRC-32 of image ids, in order."""
    return compute_checksum((f"{image_id}\0".encode() for image_id in ids), initial)


def is_export(path: PathLike) -> bool:
    """Returns whether `path` starts with this format's signature."""
    return read_header(path, 72)[68:] == _APPLICATION_ID.to_bytes(4)


def is_database(path: PathLike) -> bool:
    """Returns whether `path` is any SQLite file, such as an unfinished job's journal."""
    return read_header(path, len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE


def read(path: Path) -> SavedProposals:
    """Opens `path` for evaluation. Boxes are read on demand."""
    file = ProposalFile(path)
    ids = list(file)
    index = file.read_index()
    return SavedProposals(
        len(ids),
        lambda row: file[ids[row]],
        ids,
        files=[image.file for image, _ in index],
        sizes=[size for _, size in index],
        has_annotation_ids=file.about["source"]["kind"] == "coco",
    )


def write(dataset: ProposalDataset, keys: Sequence[Key], path: Path) -> None:
    """Writes `dataset` losslessly. The output is deterministic, byte for byte."""
    metadata = json.dumps(dataset.metadata)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA application_id = {_APPLICATION_ID};"
            f"PRAGMA user_version = {FORMAT_VERSION}; CREATE TABLE about (json TEXT);"
            f"CREATE TABLE images (position INTEGER PRIMARY KEY, {COLUMN_TYPES});"
            "CREATE TABLE checksums (position INTEGER PRIMARY KEY, crc32 INTEGER);"
        )
        database.execute("INSERT INTO about VALUES (?)", [metadata])
        checksum = compute_ids_checksum([metadata, *keys])
        database.execute("INSERT INTO checksums VALUES (?, ?)", [_METADATA_POSITION, checksum])
        for position, row in enumerate(map(encode_row, dataset.iterate_records())):
            checksum = compute_row_checksum(row)
            database.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", (position, *row))
            database.execute("INSERT INTO checksums VALUES (?, ?)", [position, checksum])
        database.commit()


class ProposalFile(Mapping[str, Proposals]):
    """A file in the native format, as a read-only mapping from image id to `Proposals`.

    Rows are read on demand. Threads and a data loader's worker processes can share an instance.

    Args:
        path: the file that `proposal-jax generate` wrote.

    Attributes:
        about: the metadata: the method, its settings and its training data.

    Raises:
        InputError: if the file has another format or is corrupt, on opening it or on reading the
            affected image.
        OSError: if the file cannot be opened.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._lock = threading.Lock()
        self._connections: dict[int, sqlite3.Connection] = {}  # by process: none survives a fork
        weakref.finalize(self, _close_connections, self._connections)
        if not is_export(self.path):
            raise InputError(f"{path}: not a finished proposal file in the native format")
        self._stored_version = int.from_bytes(read_header(self.path, 64)[60:])  # user_version
        try:
            validate_format_version(self._stored_version, FILE_MIGRATIONS)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        with self._report_corruption():
            ((metadata,),) = self._query("SELECT json FROM about")
            self.about: dict[str, Any] = json.loads(metadata)
            # The index on `id` covers this query, so no boxes are read.
            rows = sorted(self._query("SELECT position, id FROM images ORDER BY id"))
            self._positions = {image_id: position for position, image_id in rows}
            tables = self._query("SELECT name FROM sqlite_master WHERE name = 'checksums'")
            self._has_checksums = bool(tables)  # the table is optional in format 1
            self._verify_ids()
            self._verify_checksum(_METADATA_POSITION, compute_ids_checksum([metadata, *self]))

    @contextlib.contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, zlib.error, *_DECODING_ERRORS) as error:
            cause = "".join(filter(str.isprintable, format_error(error)))[:200]
            raise InputError(f"{self.path}: the proposal file is damaged: {cause}") from error

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            if os.getpid() not in self._connections:
                uri = f"{self.path.as_uri()}?immutable=1"
                connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
                self._connections[os.getpid()] = apply_migrations(
                    connection, self._stored_version, FILE_MIGRATIONS
                )
            return self._connections[os.getpid()].execute(query, values).fetchall()

    def _verify_ids(self) -> None:
        source = self.about["source"]
        rank, shard_count = self.about.get("shard", (0, 1))
        expected_count = len(range(rank, source["images"], shard_count))
        if list(self._positions.values()) != list(range(expected_count)):
            raise ValueError(f"its index does not list the {expected_count} images")
        if shard_count == 1 and compute_ids_checksum(self) != source["ids_crc32"]:
            raise ValueError("the image ids do not match their checksum")

    def _verify_checksum(self, position: int, actual: int) -> None:
        query = "SELECT crc32 FROM checksums WHERE position = ?"
        if self._has_checksums and self._query(query, position) != [(actual,)]:
            subject = "the metadata" if position == _METADATA_POSITION else f"row {position}"
            raise ValueError(f"{subject} does not match its checksum")

    def record(self, id: str | int) -> ImageRecord:
        """Reads one image's record.

        Args:
            id: the image id.

        Returns:
            The image's id and file, its (height, width), any problem, and its proposals.

        Raises:
            KeyError: if the file has no such image.
            InputError: if the image's row is corrupt.
        """
        position = self._positions[str(id)]
        with self._report_corruption():
            rows = self._query(f"SELECT {COLUMNS} FROM images WHERE position = ?", position)
            if [row[0] for row in rows] != [str(id)]:
                raise ValueError(f"row {position} does not hold image {id!r}")
            record = decode_row(rows[0])
            self._verify_checksum(position, compute_row_checksum(rows[0]))
        return record

    def read_index(self) -> list[tuple[ImageKey, tuple[int, int]]]:
        """Returns every image's key and (height, width), in order, without decoding boxes."""
        with self._report_corruption():
            rows = self._query("SELECT id, file, height, width FROM images ORDER BY position")
            if [row[0] for row in rows] != list(self):
                raise ValueError("its rows do not match its index")
            return [(ImageKey(row[0], str(row[1])), (int(row[2]), int(row[3]))) for row in rows]

    def __getitem__(self, id: str | int) -> Proposals:
        return self.record(id).proposals

    def __contains__(self, id: object) -> bool:
        return str(id) in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"{self.path.name}: {len(self)} images, by {self.about['method']}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def close(self) -> None:
        """Closes the file. A later read opens it again."""
        _close_connections(self._connections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_connections(connections: dict[int, sqlite3.Connection]) -> None:
    while connections:
        connections.popitem()[1].close()
