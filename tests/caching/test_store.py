import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from proposal_jax.caching import keys, store
from proposal_jax.ops.platform import assume_accelerator

ARRAYS = [np.arange(600, dtype=np.float32).reshape(20, 30).T, np.array(True), np.zeros((0, 2))]
ENTRY = store.Entry({"name": "a"}, ARRAYS * 4)


@pytest.fixture
def source_path(tmp_path, monkeypatch):
    """The only file of the package, as far as keys are concerned."""
    path = tmp_path / "package/ops/a.py"
    path.parent.mkdir(parents=True)
    path.write_text("a = 1")
    monkeypatch.setattr(keys, "_PACKAGE_DIRECTORY", tmp_path / "package")
    keys._describe_installation.cache_clear()
    yield path
    keys._describe_installation.cache_clear()


def test_read_entry_after_write_has_same_arrays_in_order():
    store.write_entry("a", ENTRY)
    entry = store.read_entry("a")
    assert entry.metadata == ENTRY.metadata
    for actual, expected in zip(entry.arrays, ENTRY.arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content.replace(b"C", b"D"),
    ],
)
def test_read_entry_damaged_file_is_missing_until_rewritten(cache_directory, damage):
    store.write_entry("a", ENTRY)
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert store.read_entry("a") is None
    store.write_entry("a", ENTRY)
    assert store.read_entry("a").metadata == ENTRY.metadata


def test_read_entry_file_of_other_key_is_missing(cache_directory):
    store.write_entry("a", ENTRY)
    shutil.copy(*(cache_directory / f"proposal_jax_{key}.entry" for key in "ab"))
    assert store.read_entry("b") is None


def test_write_entry_unwritable_directory_is_ignored(cache_directory):
    cache_directory.write_text("not a directory")
    store.write_entry("a", ENTRY)
    assert store.read_entry("a") is None


def test_write_entry_concurrent_writers_leave_valid_entry():
    store.write_entry("a", ENTRY)

    def write_and_read(_):
        store.write_entry("a", ENTRY)
        return store.read_entry("a").metadata

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(12))) == [ENTRY.metadata] * 12


def test_write_entry_full_cache_evicts_only_own_least_recent_files(cache_directory, monkeypatch):
    for key in "ab":
        store.write_entry(key, ENTRY)
    entry_bytes = (cache_directory / "proposal_jax_a.entry").stat().st_size
    for name in ("jit_other-1-cache", "jit_proposal_jax_b-1-cache"):
        (cache_directory / name).write_text("executable")
    for path in cache_directory.iterdir():
        os.utime(path, (1, 1))
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", 2 * entry_bytes)
    store.read_entry("a")
    store.write_entry("c", ENTRY)
    expected = ["jit_other-1-cache", "proposal_jax_a.entry", "proposal_jax_c.entry"]
    assert sorted(path.name for path in cache_directory.iterdir()) == expected


def test_write_entry_source_edited_while_running_writes_nothing(source_path):
    key = keys.compute_key()
    source_path.write_text("a = 2")
    store.write_entry(key, ENTRY)
    assert store.read_entry(key) is None


def test_compute_key_any_changed_input_gives_other_key(source_path, monkeypatch):
    all_keys = [keys.compute_key("a"), keys.compute_key("b")]
    for context in (
        jax.enable_x64(),
        jax.default_matmul_precision("bfloat16"),
        assume_accelerator(),
    ):
        with context:
            all_keys.append(keys.compute_key("a"))
    assert keys.compute_key("a") == all_keys[0]
    for apply_change in (
        lambda: source_path.write_text("a = 2"),
        lambda: source_path.with_name("model.json").write_text("{}"),
        lambda: monkeypatch.setattr(keys, "_get_version", lambda library: "99"),
    ):
        apply_change()
        keys._describe_installation.cache_clear()
        all_keys.append(keys.compute_key("a"))
    assert len(set(all_keys)) == len(all_keys)
