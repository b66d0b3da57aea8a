"""A job's completed results, which survive a kill or a full disk. It is also the job's lock."""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from proposal_jax.errors import InputError, format_error
from proposal_jax.proposal_files.formats import native
from proposal_jax.proposal_files.records import ImageRecord
from proposal_jax.utils import files

_COMMIT_INTERVAL_SECONDS = 2
_APPLICATION_ID = int.from_bytes(b"PJAJ")
_PAGE_BYTES = 4096
_CHECKSUM_BYTES = 4  # at the end of each row's `boxes`
_TABLES = {
    "about": "(json TEXT)",
    "images": f"(stamp TEXT, crc32 INTEGER, {native.COLUMN_TYPES})",
    "outputs": "(content_crc32 INTEGER, job_crc32 INTEGER)",
}
_CORRUPTION_ERRORS = sqlite3.DatabaseError, UnicodeDecodeError, MemoryError
_MAX_RECOVERY_GAP = 100_000  # consecutive row ids without a readable row


class FileFingerprint(NamedTuple):
    """Detects a changed file: by its size and timestamps, and if they differ, by its content."""

    stat_signature: str
    crc32: int


def _get_stat_signature(path: str) -> str:
    status = os.stat(path)  # noqa: PTH116
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def compute_fingerprint(path: str) -> FileFingerprint | None:
    """Returns the fingerprint of `path`, or None if it is not a readable regular file."""
    try:
        if os.path.isfile(path):  # noqa: PTH113
            return FileFingerprint(_get_stat_signature(path), files.compute_path_checksum(path))
    except OSError:
        pass
    return None


def _is_journal(path: Path) -> bool:
    """Accepts any one signature, so that a corrupt first page does not block the job."""
    page = files.read_header(path, _PAGE_BYTES)
    has_schema = _TABLES["images"].encode() in page
    is_blank = not any(page) or (page.startswith(b"SQLite format") and len(page) < 72)
    return page[68:72] == _APPLICATION_ID.to_bytes(4) or has_schema or is_blank


def _open_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=0)
    database.text_factory = lambda data: data.decode(errors="replace")
    return database


def _create_tables(database: sqlite3.Connection) -> None:
    """Acquires the lock, and creates any missing tables."""
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
    if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    for name, columns in _TABLES.items():
        database.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
    database.commit()


class Journal:
    """`OUTPUT.partial`. Only one process can have it open, and it is deleted if it is empty.

    It holds the images that succeeded, and the checksum of each output that was written from them.
    """

    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = self.get_path(output)
        self._last_commit_time = time.monotonic()
        self._config_checksum = 0
        self._is_finished = False
        # Closing any descriptor of a file drops this process's locks on it, so this comes first.
        kind = files.OutputKind("a journal", _is_journal)
        if self.path.exists() and not files.is_output_kind(self.path, kind):
            raise InputError(f"{self.path}: exists and is not a journal; move it")
        with self._report_errors():
            self._database = _open_database(self.path)
            try:
                if not self._lock_and_verify():
                    self._recover_rows()
            except BaseException:
                self._database.close()
                raise

    @staticmethod
    def get_path(output: Path) -> Path:
        """Returns the path of an output's journal."""
        return output.with_name(f"{output.name}.partial")

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
                raise InputError(f"{self.output}: another run is writing it") from error
            raise InputError(f"{self.path}: {format_error(error)}") from error

    def _lock_and_verify(self) -> bool:
        """Acquires the lock, and returns whether the database's structure is intact."""
        try:
            _create_tables(self._database)
            schemas = self._query("SELECT sql FROM sqlite_master WHERE type = 'table'")
            expected = [(f"CREATE TABLE {name} {text}",) for name, text in _TABLES.items()]
            return schemas == expected and self._query("PRAGMA integrity_check(1)") == [("ok",)]
        except _CORRUPTION_ERRORS as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise
            return False

    def _recover_rows(self) -> None:
        """Replaces the file by a new database with every row that can still be read."""
        with files.write_atomically(self.path) as staged_path:
            with contextlib.closing(_open_database(staged_path)) as recovered:
                _create_tables(recovered)
                for table in _TABLES:
                    for row in self._read_intact_rows(table):
                        placeholders = ",".join("?" * len(row))
                        with contextlib.suppress(sqlite3.IntegrityError):
                            recovered.execute(f"INSERT INTO {table} VALUES ({placeholders})", row)
                recovered.commit()
            self._database.close()
        self._database = _open_database(self.path)
        _create_tables(self._database)

    def _read_intact_rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        """Yields rows by point lookups, as a scan would end at the first corrupt page."""
        with contextlib.suppress(*_CORRUPTION_ERRORS):
            self._database.rollback()
            self._query("PRAGMA writable_schema = ON")  # lets SQLite open a truncated file
        columns = ", ".join(column.split()[0] for column in _TABLES[table][1:].split(", "))
        last_row_id = 0
        row_id = 0
        while (row_id := row_id + 1) <= last_row_id + _MAX_RECOVERY_GAP:
            try:
                rows = self._query(f"SELECT {columns} FROM {table} WHERE rowid = ?", row_id)
            except _CORRUPTION_ERRORS:
                continue
            if rows:
                last_row_id = row_id
                yield rows[0]
            elif not self._has_rows_after(table, row_id):
                return

    def _has_rows_after(self, table: str, row_id: int) -> bool:
        try:
            return bool(self._query(f"SELECT 1 FROM {table} WHERE rowid > ? LIMIT 1", row_id))
        except _CORRUPTION_ERRORS:
            return True

    def _query(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def read_ids(self) -> set[str]:
        """Returns the ids of the images that have a row."""
        return {image_id for (image_id,) in self._query("SELECT id FROM images")}

    def begin_run(self, run_config: dict[str, Any], overwrite: bool) -> None:
        """Raises `InputError` for rows of another `run_config`, or deletes them if `overwrite`."""
        self._config_checksum = files.compute_json_checksum(run_config)
        text = json.dumps(run_config)
        stored = self._query("SELECT json FROM about")
        if stored == [(text,)]:
            return
        # Row checksums cover the configuration, so rows survive corruption of its stored copy.
        ids = self.read_ids()
        if ids and not any(map(self._read_row, ids)):
            if not overwrite and (difference := _compare_run_config(stored, run_config)):
                raise InputError(
                    f"{self.path}: {difference}; repeat that command to finish it, or overwrite"
                )
            self._query("DELETE FROM images")
        self._query("DELETE FROM about")
        self._query("INSERT INTO about VALUES (?)", text)
        self.commit()

    def _read_row(self, image_id: str) -> tuple[Any, ...] | None:
        """Returns the row, or None if it is missing, corrupt, or from another configuration."""
        for *columns, blob in self._query("SELECT * FROM images WHERE id = ?", image_id):
            with contextlib.suppress(TypeError):  # damage can change a column's type
                row = (*columns, blob[:-_CHECKSUM_BYTES])
                if self._compute_checksum(row) == blob[-_CHECKSUM_BYTES:]:
                    return row
        return None

    def _compute_checksum(self, row: tuple[Any, ...]) -> bytes:
        return native.compute_row_checksum(row, self._config_checksum).to_bytes(_CHECKSUM_BYTES)

    def is_current(self, image_id: str, path: str) -> bool:
        """Returns whether the image has an intact row, and its file has not changed since."""
        if not (row := self._read_row(image_id)):
            return False
        with contextlib.suppress(OSError, ValueError):
            if row[0] == _get_stat_signature(path):
                return True
        fingerprint = compute_fingerprint(path)
        return fingerprint is not None and fingerprint.crc32 == row[1]

    def add_row(self, fingerprint: FileFingerprint, image_row: native.Row) -> None:
        """Inserts one image's row, and commits if `_COMMIT_INTERVAL_SECONDS` have passed."""
        row = (*fingerprint, *image_row)
        blob = row[-1] + self._compute_checksum(row)
        self._query("INSERT OR REPLACE INTO images VALUES (?,?,?,?,?,?,?,?)", *row[:-1], blob)
        if time.monotonic() > self._last_commit_time + _COMMIT_INTERVAL_SECONDS:
            self.commit()

    def discard_rows(self, image_ids: Iterable[str]) -> None:
        """Deletes the rows of these images."""
        self._database.executemany("DELETE FROM images WHERE id = ?", zip(image_ids))

    def commit(self) -> None:
        """Commits all pending changes."""
        self._database.commit()
        self._last_commit_time = time.monotonic()

    def read_record(self, image_id: str) -> ImageRecord:
        """Returns one image's result."""
        if not (row := self._read_row(image_id)):
            raise InputError(f"{self.path}: the row of {image_id!r} is damaged; run again")
        return native.decode_row(row[2:])

    def register_output(self, staged_path: Path, job_checksum: int) -> None:
        """Records that the job with this checksum is about to rename a file to the output."""
        content_checksum = files.compute_path_checksum(staged_path)
        self._query("INSERT INTO outputs VALUES (?, ?)", content_checksum, job_checksum)
        self.commit()

    def find_output_writers(self) -> set[int]:
        """Returns the checksums of the registered jobs that wrote the output as it is now."""
        rows = self._query("SELECT content_crc32, job_crc32 FROM outputs")
        if not rows or not self.output.exists():
            return set()
        content_checksum = files.compute_path_checksum(self.output)
        return {job_checksum for checksum, job_checksum in rows if checksum == content_checksum}

    def unregister_outputs(self) -> None:
        """Makes the output need `overwrite` again."""
        self._query("DELETE FROM outputs")

    def mark_finished(self) -> None:
        """Marks the output as complete, so that the journal is deleted on exit."""
        self._is_finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._report_errors(), contextlib.closing(self._database):
            if isinstance(error, sqlite3.Error):
                raise error
            self.commit()
            is_empty = not self._query(
                "SELECT 1 FROM images UNION ALL SELECT 1 FROM outputs LIMIT 1"
            )
        if self._is_finished or is_empty:
            self.path.unlink(missing_ok=True)


def _compare_run_config(rows: list[Any], run_config: dict[str, Any]) -> str | None:
    """Describes a difference from table `about`, or returns None if it cannot be parsed."""
    try:
        return files.describe_difference(json.loads(rows[0][0]), run_config, "the journal")
    except (ValueError, LookupError, TypeError):
        return None
