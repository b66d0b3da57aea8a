"""boundaries.py."""

import json

import numpy as np
import pytest

import proposal_jax as pj
from lib import boundary_benchmark, boundary_metrics
from lib.boundary_metrics import BoundaryEvaluation, count_matches
from lib.ridges import compute_ridge_map
from proposal_jax.data.bsds import read_symmax
from proposal_jax.inference.maps import ContourSymmetryMaps


@pytest.fixture(autouse=True)
def single_process(monkeypatch):
    monkeypatch.setattr(boundary_metrics, "get_core_count", lambda: 1)


@pytest.fixture
def fake_network(monkeypatch):
    """Replaces the network's forward pass, which is slow to compile."""

    def compute_maps(image, network):
        ridge_map = compute_ridge_map(image)
        return ContourSymmetryMaps(1 - ridge_map, np.sqrt(ridge_map))

    monkeypatch.setattr(boundary_benchmark, "contour_and_symmetry", compute_maps)


@pytest.mark.parametrize("is_stubbed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_boundaries_report_matches_evaluation_and_is_protected(
    run_script, written_figures, assert_panels, request, boundary_directories, tmp_path, is_stubbed
):
    if is_stubbed:
        request.getfixturevalue("fake_network")
    bsds_dir, symmax_dir = boundary_directories
    flags = {"bsds_dir": bsds_dir, "symmax_dir": symmax_dir, "workdir": tmp_path}
    flags |= {"branch": "symmetry", "networks": "light,ridges", "thresholds": 9}
    process = run_script("boundaries.py", **flags)
    assert process.returncode == 0, process.stderr
    rows = json.loads((tmp_path / "symmetry.json").read_text())["results"]
    assert [row["network"] for row in rows] == ["light", "ridges"]
    counts = [
        count_matches(
            pj.thin(
                boundary_benchmark.contour_and_symmetry(example.image, "light").symmetry
            ).strength,
            example.ground_truth,
            np.arange(1, 10) / 10,
            0.01,
        )
        for example in read_symmax(symmax_dir, bsds_dir, "test")
    ]
    expected = BoundaryEvaluation(np.stack(counts))
    assert rows[0]["ODS"] > 0
    assert rows[0]["ODS"] == pytest.approx(expected.compute_ods())
    assert f"{rows[0]['ODS']:.3f}" in process.stdout
    np.testing.assert_allclose((rows[0]["recall"], rows[0]["precision"]), expected.compute_curve())

    curves = {
        f"ODS {row['ODS']:.3f}: {row['network']}": (row["recall"], row["precision"]) for row in rows
    }
    assert_panels(written_figures["symmetry"], {"symmetry, SYMMAX300 test, 4 images": curves})
    assert written_figures["symmetry"].axes[0].get_xlabel() == "Recall"
    assert written_figures["symmetry"].axes[0].get_ylabel() == "Precision"
    assert "symmetry.json: already exists" in run_script("boundaries.py", **flags).stderr


@pytest.mark.usefixtures("fake_network", "skip_plots")
def test_boundaries_training_split_rejected_unless_allowed(
    run_script, boundary_directories, tmp_path
):
    flags = {"bsds_dir": boundary_directories[0], "workdir": tmp_path, "split": "val"}
    flags |= {"limit": 1, "thresholds": 1}
    assert "light: 1 of the 1 evaluation" in run_script("boundaries.py", **flags).stderr
    assert run_script("boundaries.py", **flags, allow_train_overlap=True).returncode == 0
    assert json.loads((tmp_path / "contour.json").read_text())["results"][0]["train_overlap"] == 1


@pytest.mark.slow
def test_boundaries_other_working_directory_workers_import_lib(
    launch_script, boundary_directories, tmp_path
):
    flags = {"bsds_dir": boundary_directories[0], "workdir": tmp_path, "networks": "ridges"}
    process = launch_script("boundaries.py", **flags, thresholds=3)
    assert process.returncode == 0, process.stderr
    assert "| ridges " in process.stdout
