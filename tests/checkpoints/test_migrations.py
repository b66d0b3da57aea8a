"""The migration mechanism, and the stored models of every format version."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints import migrations
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.checkpoints.migrations import FORMAT_VERSION, add_setting, apply_migrations

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT_1_DIRECTORY = STORED_DIRECTORY / "format_1"
VERSIONS = range(1, FORMAT_VERSION + 1)
STEPS = [lambda text: text + " to 2", lambda text: text + " to 3"]


def copy_stored_model(name, version, tmp_path):
    """A stored model that has only `model.json` uses the arrays of its format-1 counterpart."""
    directory = shutil.copytree(STORED_DIRECTORY / f"format_{version}" / name, tmp_path / name)
    if not (directory / "arrays").exists():
        shutil.copytree(FORMAT_1_DIRECTORY / name / "arrays", directory / "arrays")
    assert json.loads((directory / "model.json").read_text())["format_version"] == version
    return directory


@pytest.mark.parametrize(("version", "expected"), [(1, "x to 2 to 3"), (2, "x to 3"), (3, "x")])
def test_apply_migrations_supported_version_applies_later_steps(version, expected):
    assert apply_migrations("x", version, STEPS) == expected


@pytest.mark.parametrize(
    ("version", "message"),
    [(4, "is 4, but this release reads up to 3"), (0, "not 0"), ("1", "not '1'"), (1.0, "not 1.0")],
)
def test_apply_migrations_unsupported_version_raises(version, message):
    with pytest.raises(pj.InputError, match=message):
        apply_migrations("x", version, STEPS)


def test_restore_checkpoint_appended_step_adds_setting_to_its_family(monkeypatch):
    steps = [
        *migrations.CHECKPOINT_MIGRATIONS,
        lambda checkpoint: add_setting(checkpoint, {"cascade"}, "new", 7),
    ]
    monkeypatch.setattr(migrations, "CHECKPOINT_MIGRATIONS", steps)
    assert restore_checkpoint(FORMAT_1_DIRECTORY / "model").settings["new"] == 7
    assert "new" not in restore_checkpoint(FORMAT_1_DIRECTORY / "refined").settings


def test_restore_checkpoint_renaming_step_verifies_stored_names(monkeypatch):
    def rename_arrays(checkpoint):
        arrays = {name.upper(): array for name, array in checkpoint.arrays.items()}
        return dataclasses.replace(checkpoint, arrays=arrays)

    steps = [*migrations.CHECKPOINT_MIGRATIONS, rename_arrays]
    monkeypatch.setattr(migrations, "CHECKPOINT_MIGRATIONS", steps)
    assert "FILTERS" in restore_checkpoint(FORMAT_1_DIRECTORY / "model").arrays


def test_load_format_1_refined_uses_mobilenet():
    assert pj.load(FORMAT_1_DIRECTORY / "refined").settings.backbone == "mobilenet_v3"


@pytest.mark.parametrize("name", ["model", "refined", "network"])
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_restore_checkpoint_later_format_equals_migrated_format_1(name, version, tmp_path):
    actual = restore_checkpoint(copy_stored_model(name, version, tmp_path))
    np.testing.assert_equal(vars(actual), vars(restore_checkpoint(FORMAT_1_DIRECTORY / name)))


@pytest.mark.parametrize("version", VERSIONS)
def test_propose_stored_cascade_matches_recorded_boxes(photo, version, tmp_path):
    expected = json.loads((FORMAT_1_DIRECTORY / "chelsea.json").read_text())
    directory = copy_stored_model("model", version, tmp_path)
    actual = pj.propose(photo, directory, len(expected["scores"]))
    np.testing.assert_allclose(actual.boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-4)


def test_refine_format_1_model_matches_recorded_boxes(photo):
    expected = json.loads((FORMAT_1_DIRECTORY / "chelsea_refined.json").read_text())
    actual = pj.refine(photo, expected["given"], FORMAT_1_DIRECTORY / "refined", sort=False)
    np.testing.assert_allclose(actual.boxes, expected["boxes"], atol=0.05)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-3)


def test_contour_and_symmetry_format_1_network_matches_recorded_maps(photo):
    actual = np.array(pj.contour_and_symmetry(photo, FORMAT_1_DIRECTORY / "network"))
    expected = np.load(FORMAT_1_DIRECTORY / "chelsea_maps.npy")
    np.testing.assert_allclose(actual[:, ::10, ::10], expected, atol=1e-3)
