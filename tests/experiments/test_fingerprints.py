import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import proposal_jax as pj
from lib import fingerprints


@pytest.fixture
def annotation(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"0123")
    arrays = np.array([[0.0, 0, 9, 9]]), np.array(["cat"]), np.array([False])
    return pj.Annotation("a", tmp_path / "a.jpg", *arrays)


@pytest.mark.parametrize(
    ("field", "value"), [("boxes", [[0.0, 0, 9, 8]]), ("classes", ["cow"]), ("difficult", [True])]
)
def test_fingerprint_dataset_changed_annotation_differs(annotation, field, value):
    changed = dataclasses.replace(annotation, **{field: np.array(value)})
    original = fingerprints.fingerprint_dataset([annotation] * 3)
    assert fingerprints.fingerprint_dataset([annotation, changed, annotation]) != original


def test_fingerprint_dataset_moved_image_depends_only_on_content(annotation, tmp_path):
    original = fingerprints.fingerprint_dataset([annotation])
    moved = dataclasses.replace(annotation, path=annotation.path.rename(tmp_path / "b.jpg"))
    assert fingerprints.fingerprint_dataset([moved]) == original
    moved.path.write_bytes(b"0124")
    assert fingerprints.fingerprint_dataset([moved]) != original


@pytest.mark.parametrize(
    ("name", "is_covered"),
    [
        ("package/ops/a.py", True),
        ("weights/model.json", True),
        ("scripts/peer.py", True),
        ("scripts/lib/tables.py", True),
        ("package/__pycache__/a.pyc", False),
        ("scripts/metrics.json", False),
    ],
)
def test_fingerprint_code_edited_file_differs_if_source(tmp_path, monkeypatch, name, is_covered):
    (tmp_path / "weights").mkdir()
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("1")
    monkeypatch.setattr(fingerprints, "_PACKAGE_DIRECTORY", tmp_path / "package")
    monkeypatch.setattr(fingerprints, "WEIGHTS_DIRECTORY", tmp_path / "weights")
    monkeypatch.setattr(fingerprints, "SCRIPTS_DIRECTORY", tmp_path / "scripts")
    original = fingerprints.fingerprint_code()
    (tmp_path / name).write_text("2")
    assert (fingerprints.fingerprint_code() != original) == is_covered


def test_list_source_files_checkout_covers_package_scripts_and_lib():
    root = Path(__file__).resolve().parents[2]
    expected = {
        Path(pj.__file__).with_name("ops") / "nms.py",
        root / "experiments/opencv_peer.py",
        root / "experiments/lib/tables.py",
    }
    assert expected <= set(fingerprints.list_source_files())


def test_library_versions_installed_libraries_are_listed():
    expected = {f"jax {jax.__version__}", f"numpy {np.__version__}"}
    assert expected <= set(fingerprints._get_library_versions())


def test_fingerprint_model_changed_setting_or_key_differs():
    model = pj.load("sas")
    models = [
        model,
        pj.load("sas", settings={"nms_threshold": 0.123}),
        model.replace(params=jax.random.key(1)),
        model.replace(params=jax.random.key(2)),
    ]
    assert len(set(map(fingerprints.fingerprint_model, models))) == 4
