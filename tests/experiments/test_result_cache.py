import dataclasses
import json

import numpy as np
import pytest
from matplotlib.figure import Figure

import proposal_jax as pj
from lib.result_cache import PartResult, Workdir, concatenate_parts


@pytest.fixture
def result(shapes_dir):
    dataset = pj.read_voc(shapes_dir, "test")
    boxes = [image.boxes[:1] + 3 for image in dataset]
    return PartResult(pj.evaluate(dataset, boxes, ["dollar", "hosang"]), {"ms": 1.5})


def test_part_same_config_restores_identical_result(result, tmp_path):
    Workdir(tmp_path).get_or_compute("a", {"solvers": ("l1",)}, lambda: result)
    restored = Workdir(tmp_path).get_or_compute("a", {"solvers": ("l1",)}, pytest.fail)
    assert restored.measurements == result.measurements
    assert list(restored.evaluations) == ["dollar", "hosang"]
    for name, evaluation in result.evaluations.items():
        assert restored.evaluations[name].summarize() == evaluation.summarize()
        np.testing.assert_equal(vars(restored.evaluations[name]), vars(evaluation))


def test_part_other_config_rejected_unless_overwritten(result, tmp_path):
    Workdir(tmp_path).get_or_compute("a", {"seed": 1}, lambda: result)
    with pytest.raises(pj.InputError, match=r"a\.npz: has a different configuration: seed is 2"):
        Workdir(tmp_path).get_or_compute("a", {"seed": 2}, PartResult)
    assert Workdir(tmp_path).get_or_compute("a", {"seed": 1}, PartResult).measurements
    Workdir(tmp_path, overwrite=True).get_or_compute("a", {"seed": 2}, PartResult)
    assert not Workdir(tmp_path).get_or_compute("a", {"seed": 2}, pytest.fail).measurements


def test_part_changed_code_is_recomputed_once(result, tmp_path):
    workdir = Workdir(tmp_path)
    workdir.get_or_compute("a", {}, lambda: result)
    updated = dataclasses.replace(workdir, code_fingerprint=workdir.code_fingerprint + 1)
    assert not updated.get_or_compute("a", {}, PartResult).measurements
    assert not updated.get_or_compute("a", {}, pytest.fail).measurements


def test_part_earlier_release_rejected_unless_overwritten(result, tmp_path):
    np.savez(tmp_path / "a.npz", header=json.dumps({"about": [1], "protocols": {}, "figures": {}}))
    with pytest.raises(pj.InputError, match="is from an earlier release"):
        Workdir(tmp_path).get_or_compute("a", {}, pytest.fail)
    assert Workdir(tmp_path, overwrite=True).get_or_compute("a", {}, lambda: result) is result


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_part_truncated_file_rejected(result, tmp_path, kept_fraction):
    Workdir(tmp_path).get_or_compute("a", {}, lambda: result)
    content = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(pj.InputError, match=r"a\.npz: exists and is not a saved part"):
        Workdir(tmp_path).get_or_compute("a", {}, PartResult)


@pytest.mark.parametrize("overwrite", [False, True])
def test_part_unrelated_file_rejected(tmp_path, overwrite):
    np.savez(tmp_path / "a.npz", boxes=[1])
    with pytest.raises(pj.InputError, match=r"a\.npz: exists and is not a saved part"):
        Workdir(tmp_path, overwrite).get_or_compute("a", {}, pytest.fail)


def test_write_report_failed_plot_keeps_previous_file(tmp_path, monkeypatch):
    def save_partially(path, **options):
        path.write_bytes(b"partial")
        raise OSError("disk full")

    figure = Figure()
    Workdir(tmp_path).write_report({}, {"a": figure})
    content = (tmp_path / "a.png").read_bytes()
    monkeypatch.setattr(figure, "savefig", save_partially)
    with pytest.raises(OSError, match="disk full"):
        Workdir(tmp_path).write_report({}, {"a": figure})
    assert (tmp_path / "a.png").read_bytes() == content


def test_compute_in_parts_longer_dataset_computes_only_new_images(shapes_dir, tmp_path):
    dataset = pj.read_voc(shapes_dir, "test")
    computed_ids = []

    def evaluate_images(images):
        computed_ids.extend(image.id for image in images)
        return PartResult(pj.evaluate(images, [image.boxes[:1] + 3 for image in images]))

    Workdir(tmp_path).compute_in_parts("a", {}, dataset[:6], evaluate_images, 3)
    parts = Workdir(tmp_path).compute_in_parts("a", {}, dataset[:10], evaluate_images, 3)
    assert computed_ids == [image.id for image in dataset[:10]]
    expected = evaluate_images(dataset[:10]).evaluations["best_overlap"]
    assert concatenate_parts(parts)["best_overlap"].summarize() == expected.summarize()
