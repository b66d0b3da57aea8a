"""voc07.py, coco.py and unseen.py."""

import json
import re
import shutil

import numpy as np
import pytest
from synthetic import SMALL_SETTINGS, write_coco

import proposal_jax as pj
from lib import evaluation_run, tables
from proposal_jax.evaluation.metrics import concatenate_evaluations, match_image

# The default of `pj.propose`, so that the scripts and the references share one compiled program.
MAX_PROPOSALS = 1000


@pytest.fixture
def training_calls(monkeypatch, shapes_model):
    """Replaces an experiment's training with a copy of `shapes_model`, and lists the calls."""
    calls = []

    def copy_model(data_dir, output, key, **options):
        calls.append(options)
        shutil.copytree(shapes_model, output, dirs_exist_ok=True)

    monkeypatch.setattr(evaluation_run, "train", copy_model)
    return calls


@pytest.fixture
def experiments(monkeypatch):
    """Lists the experiments that a script requests, without running them."""
    requested = []
    monkeypatch.setattr(
        evaluation_run, "run_experiment", lambda experiment, *_: requested.append(experiment)
    )
    return requested


def evaluate_method(dataset, method, protocol):
    boxes = [pj.propose(image.path, method).boxes for image in dataset]
    return pj.evaluate(dataset, boxes, [protocol])[protocol]


@pytest.mark.usefixtures("skip_plots")
def test_voc07_repeated_run_trains_once_and_protects_results(
    run_script, forbid_calls, shapes_dir, tmp_path
):
    flags = {
        "data_dir": shapes_dir,
        "workdir": tmp_path,
        "max_proposals": MAX_PROPOSALS,
        **SMALL_SETTINGS,
    }
    first_run = run_script("voc07.py", **flags)
    assert first_run.returncode == 0, first_run.stderr
    assert "Stage I" in first_run.stderr
    assert "MABO" in first_run.stdout
    assert "| tall" in first_run.stdout
    metrics_text = (tmp_path / "metrics.json").read_text()
    protocols = json.loads(metrics_text)["protocols"]
    assert set(protocols) == {"best_overlap", "dollar", "hosang"}
    assert protocols["best_overlap"]["recall"][3][0] >= 0.9  # ten boxes, IoU 0.5

    forbid_calls(evaluation_run, "propose_many")
    second_run = run_script("voc07.py", **flags)
    assert second_run.stdout == first_run.stdout
    assert "Stage I" not in second_run.stderr
    other_run = run_script("voc07.py", **flags, seed=1)
    assert other_run.returncode == 1
    assert re.search("metrics.json: has a different configuration: train is true", other_run.stderr)
    assert (tmp_path / "metrics.json").read_text() == metrics_text


def test_voc07_plots_match_evaluation(
    run_script,
    written_figures,
    assert_panels,
    compute_iou_curve,
    compute_count_curve,
    shapes_dir,
    shapes_model,
    tmp_path,
):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "max_proposals": MAX_PROPOSALS}
    process = run_script("voc07.py", **flags, method=shapes_model, protocol="dollar", limit=5)
    assert process.returncode == 0, process.stderr
    evaluation = evaluate_method(pj.read_voc(shapes_dir, "test")[:5], shapes_model, "dollar")
    title = "shapes, shapes test, dollar"
    iou_curves = {
        f"top {count:,}": compute_iou_curve(evaluation, count) for count in (1000, 100, 10, 1)
    }
    count_curves = {
        f"IoU {iou}": compute_count_curve(evaluation, iou) for iou in (0.5, 0.6, 0.7, 0.8)
    }
    assert_panels(written_figures["recall_iou"], {title: iou_curves})
    assert_panels(written_figures["recall_count"], {title: count_curves})
    axis_labels = [
        (axes.get_xlabel(), axes.get_xscale(), axes.get_ylabel())
        for name in ("recall_iou", "recall_count")
        for axes in written_figures[name].axes
    ]
    assert axis_labels == [("IoU threshold", "linear", "Recall"), ("Proposals", "log", "Recall")]


@pytest.mark.usefixtures("skip_plots")
def test_voc07_no_training_flags_loads_shipped_model(run_script, shapes_dir, tmp_path):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "max_proposals": MAX_PROPOSALS}
    process = run_script("voc07.py", **flags, limit=3, protocol="hosang")
    assert "hosang: 3 images" in process.stdout
    assert "VOC2007 trainval" in process.stdout
    assert not (tmp_path / "model").exists()
    assert json.loads((tmp_path / "metrics.json").read_text())["experiment"] == {
        "data_dir": "shapes",
        "split": "test",
        "limit": 3,
        "method": "cascade",
        "settings": {},
        "max_proposals": MAX_PROPOSALS,
        "train": False,
        "train_split": "trainval",
        "seed": 0,
    }


@pytest.mark.parametrize(("flags", "search"), [({}, "quality"), ({"search": "fast"}, "fast")])
def test_voc07_preset_sets_method_and_overridable_settings(run_script, experiments, flags, search):
    run_script("voc07.py", data_dir="data", workdir="run", preset="closest_to_paper", **flags)
    (experiment,) = experiments
    assert experiment.method == "contour_symmetry_vgg16"
    assert experiment.settings.items() >= {"felzenszwalb": True, "search": search}.items()
    assert not experiment.train


def test_voc07_preset_with_method_rejected(run_script, experiments):
    flags = {"data_dir": "data", "workdir": "run", "preset": "closest_to_paper"}
    assert "omit --method=cascade" in run_script("voc07.py", **flags, method="cascade").stderr
    assert not experiments


def test_voc07_training_untrainable_method_rejected(run_script, shapes_dir, tmp_path):
    process = run_script("voc07.py", data_dir=shapes_dir, workdir=tmp_path, method="sas", seed=1)
    assert "method is 'sas', but training requires one of cascade" in process.stderr


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.parametrize("change", ["data", "code", "settings", "model", "record"])
def test_voc07_changed_training_input_rejects_model(
    run_script, writable_dir, training_calls, change_library_versions, tmp_path, change
):
    flags = {"data_dir": writable_dir, "workdir": tmp_path, "limit": 1, **SMALL_SETTINGS}
    flags["max_proposals"] = MAX_PROPOSALS
    assert run_script("voc07.py", **flags).returncode == 0
    expected_pattern = f"model: has a different configuration: .*{change}"
    if change == "data":
        path = writable_dir / "Annotations/005.xml"
        path.write_text(path.read_text().replace("tall", "wide"))
    elif change == "code":
        change_library_versions()
    elif change == "settings":
        (tmp_path / "metrics.json").unlink()
        flags["negatives"] = 500
    elif change == "model":
        path = tmp_path / "model/model.json"
        path.write_text(path.read_text().replace("key [0, 0]", "key [0, 1]"))
        expected_pattern = "is not the model in model.training.json"
    else:
        (tmp_path / "model.training.json").unlink()
        expected_pattern = "has no training record"
    assert re.search(expected_pattern, run_script("voc07.py", **flags).stderr)
    assert len(training_calls) == 1
    assert run_script("voc07.py", **flags, overwrite=True).returncode == 0
    assert run_script("voc07.py", **flags).returncode == 0
    assert len(training_calls) == 2


@pytest.mark.usefixtures("skip_plots")
def test_voc07_allowed_overlap_is_recorded(run_script, writable_dir, shapes_model, tmp_path):
    (writable_dir / "ImageSets/Main/mixed.txt").write_text("000\n001\n070\n")
    flags = {"data_dir": writable_dir, "workdir": tmp_path, "max_proposals": MAX_PROPOSALS}
    flags |= {"method": shapes_model, "split": "mixed"}
    process = run_script("voc07.py", **flags, allow_train_overlap=True)
    assert "2 of the 3 evaluation images are training images" in process.stdout
    assert json.loads((tmp_path / "metrics.json").read_text())["train_overlap"] == 2


@pytest.mark.usefixtures("skip_plots")
def test_coco_recall_matches_library(run_script, shapes_dir, tmp_path):
    dataset = pj.read_voc(shapes_dir, "test")[:4]
    flags = {"annotations": write_coco(tmp_path / "a.json", dataset), "workdir": tmp_path}
    flags |= {"images": shapes_dir / "JPEGImages", "max_proposals": MAX_PROPOSALS}
    process = run_script("coco.py", **flags, method="cascade")
    assert process.returncode == 0, process.stderr
    assert "| in VOC     | 4 " in process.stdout
    assert "| not in VOC | 4 " in process.stdout
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    expected = evaluate_method(dataset, "cascade", "coco").average_recall(100)
    assert expected > 0
    assert metrics["protocols"]["coco"]["average_recall"][6] == expected
    assert metrics["experiment"]["data_dir"] == "JPEGImages"
    assert metrics["experiment"]["split"] == "a.json"


def test_coco_training_images_rejected(run_script, shapes_dir, shapes_model, tmp_path):
    annotations = write_coco(tmp_path / "a.json", pj.read_voc(shapes_dir, "all")[58:62])
    flags = {"annotations": annotations, "images": shapes_dir / "JPEGImages", "workdir": tmp_path}
    assert "2 of the 4 evaluation" in run_script("coco.py", **flags, method=shapes_model).stderr


@pytest.mark.parametrize("is_stubbed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_unseen_one_training_class_reported_separately(
    run_script, request, shapes_dir, tmp_path, is_stubbed
):
    if is_stubbed:
        request.getfixturevalue("training_calls")
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "classes": "tall", **SMALL_SETTINGS}
    process = run_script("unseen.py", **flags)
    assert process.returncode == 0, process.stderr
    dataset = pj.read_voc(shapes_dir, "test")
    by_class = evaluate_method(dataset, tmp_path / "model", "best_overlap").per_class()
    for line, name in zip(process.stdout.splitlines()[-2:], ("tall", "wide"), strict=True):
        expected = by_class[name].average_recall(10)
        assert float(line.split("|")[-4]) == pytest.approx(expected, abs=1e-3)


def test_tabulate_unseen_recall_mixed_images_gives_four_protocols():
    box = [0, 0, 10, 10]
    missed = [20, 20, 30, 30]
    images = [
        (["cat", "bus"], [missed, box]),
        (["bus", "bus", "sofa"], [box, missed, missed]),
        (["sofa"], [box]),
        (["cat"], [box]),
    ]
    dataset = [
        pj.Annotation("", None, np.float32(boxes), np.array(classes), np.zeros(len(boxes), bool))
        for classes, boxes in images
    ]
    evaluation = concatenate_evaluations(
        [match_image(image, np.float64([box]), "best_overlap") for image in dataset]
    )
    rows = tables.tabulate_unseen_recall(evaluation, dataset, ["cat"])
    assert [(row["images"], row["objects"]) for row in rows] == [(3, 5), (3, 5), (2, 4), (2, 4)]
    assert [row["R0.5@10"] for row in rows] == pytest.approx([3 / 5, 7 / 9, 2 / 4, 2 / 3])
