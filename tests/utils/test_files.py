import os
import subprocess
import sys

import pytest

import proposal_jax as pj
from proposal_jax.utils import files

NOTE = files.OutputKind("a note", lambda path: path.read_text().startswith("note"))
TREE = files.OutputKind("a tree", lambda path: (path / "leaf").exists(), is_directory=True)


@pytest.mark.parametrize(
    ("content", "overwrite", "is_input", "message"),
    [
        (b"note", False, False, "already exists"),
        (b"note", True, True, "is also an input"),
        (b"other", True, False, "is not a note"),
        (b"\xff", True, False, "is not a note"),
    ],
)
def test_validate_output_path_protected_file_is_refused(
    tmp_path, content, overwrite, is_input, message
):
    path = tmp_path / "output"
    path.write_bytes(content)
    os.link(path, tmp_path / "alias")
    with pytest.raises(pj.InputError, match=message):
        inputs = files.identify_files([tmp_path / "alias"] * is_input)
        files.validate_output_path(path, NOTE, overwrite, inputs)


def test_validate_output_path_fifo_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "output")
    with pytest.raises(pj.InputError, match="is not a note"):
        files.validate_output_path(tmp_path / "output", NOTE, overwrite=True)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ({"settings": {"sizes": (1, 2), "kappa": 1.5}, "exif": True}, None),
        (
            {"settings": {"sizes": [1, 2], "kappa": 2.0}, "exif": False},
            "settings.kappa is 2.0, but the journal was written with 1.5",
        ),
        (
            {"settings": {"sizes": [1, 2], "kappa": 1.5}},
            "exif is (unset), but the journal was written with true",
        ),
        ({"seed": None}, "seed is null, but the journal was written with (unset)"),
    ],
)
def test_describe_difference_nested_configs_names_first_parameter(requested, expected):
    stored = {"exif": True, "settings": {"kappa": 1.5, "sizes": [1, 2]}}
    assert files.describe_difference(stored, requested, "the journal") == expected


def test_write_atomically_failure_keeps_previous_content(tmp_path):
    path = tmp_path / "output"
    path.write_text("previous")
    with pytest.raises(ZeroDivisionError), files.write_atomically(path) as staged_path:
        staged_path.write_text("partial")
        raise ZeroDivisionError
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_symbolic_link_keeps_link_and_permissions(tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    (tmp_path / "link").symlink_to(target)
    with files.write_atomically(tmp_path / "link") as staged_path:
        staged_path.write_text("new")
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_write_atomically_kill_between_renames_restores_previous_directory(tmp_path):
    path = tmp_path / "output"
    path.mkdir()
    (path / "leaf").write_text("previous")
    program = """
import os, pathlib, sys
from proposal_jax.utils import files
pathlib.Path.replace = lambda *_: os._exit(9)
with files.write_atomically(sys.argv[1]) as staged_path:
    staged_path.mkdir()
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 9
    assert not path.exists()
    files.validate_output_path(path, TREE, overwrite=True)
    assert (path / "leaf").read_text() == "previous"
    with files.write_atomically(path) as staged_path:
        staged_path.mkdir()
    assert list(tmp_path.iterdir()) == [path]
