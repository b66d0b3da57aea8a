import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import restore_checkpoint, save_checkpoint

CHECKPOINT = Checkpoint("kind", {"a": 1}, "nothing", {"w": np.arange(6.0).reshape(2, 3)})


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/format_2/model", tmp_path / "m")


def test_checkpoint_relative_path_and_rename_round_trips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(CHECKPOINT, "a modèle [1]")
    Path("a modèle [1]").rename("moved [2] é#?%20")
    restored = restore_checkpoint("moved [2] é#?%20")
    assert restored.family == "kind"
    assert restored.settings == {"a": 1}
    assert restored.trained_on == "nothing"
    np.testing.assert_array_equal(restored.arrays["w"], CHECKPOINT.arrays["w"])
    assert [path.name for path in tmp_path.iterdir()] == ["moved [2] é#?%20"]


def test_save_checkpoint_existing_output_raises(tmp_path):
    save_checkpoint(CHECKPOINT, tmp_path / "m")
    with pytest.raises(pj.InputError, match="m: already exists"):
        save_checkpoint(CHECKPOINT, tmp_path / "m")
    (tmp_path / "m/notes.txt").write_text("user data")
    with pytest.raises(pj.InputError, match="is not a model directory"):
        save_checkpoint(CHECKPOINT, tmp_path / "m", overwrite=True)
    assert (tmp_path / "m/notes.txt").read_text() == "user data"


def test_save_checkpoint_failure_keeps_previous_model(tmp_path):
    save_checkpoint(CHECKPOINT, tmp_path / "m")
    unserializable = Checkpoint("other", {"a": object()}, "", CHECKPOINT.arrays)
    with pytest.raises(TypeError):
        save_checkpoint(unserializable, tmp_path / "m", overwrite=True)
    assert restore_checkpoint(tmp_path / "m").family == "kind"
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_save_checkpoint_any_output_omits_its_path(tmp_path):
    save_checkpoint(CHECKPOINT, tmp_path / "private" / "model")
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert paths
    assert not any(b"private" in path.read_bytes() for path in paths)


@pytest.mark.parametrize(
    ("edit_metadata", "message"),
    [
        (lambda metadata: metadata.update(format_version=99), "newer proposal_jax"),
        (lambda metadata: metadata.update(format_version=0), "positive integer, not 0"),
        (lambda metadata: metadata.update(family="other"), "newer proposal_jax"),
        (lambda metadata: metadata.pop("settings"), "lacks 'settings'"),
        (lambda metadata: metadata["settings"].pop("eta"), "lacks setting 'eta'"),
        (lambda metadata: metadata["settings"].update(filter_size=4), "do not fit"),
    ],
)
def test_load_invalid_metadata_names_file(model_directory, edit_metadata, message):
    path = model_directory / "model.json"
    metadata = json.loads(path.read_text())
    edit_metadata(metadata)
    path.write_text(json.dumps(metadata))
    with pytest.raises(pj.InputError, match=rf"model\.json: .*{message}"):
        pj.load(model_directory)


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_load_damaged_arrays_names_directory(model_directory, corrupt_file):
    corrupt_file(next(model_directory.glob("arrays/filters/0*")))
    with pytest.raises(pj.InputError, match="arrays: the model's arrays are missing or damaged"):
        pj.load(model_directory)
