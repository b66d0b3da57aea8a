"""cascade_sweep.py, class_specific.py, cascade_speed.py and ablation.py."""

import itertools
import re

import jax
import numpy as np
import pytest
from synthetic import SMALL_SETTINGS

import proposal_jax as pj
from lib import ablation, cascade_speed, cascade_sweep

SMALL_PAPER = SMALL_SETTINGS | {"min_side": 20, "resolution": 128, "filter_size": 4}
SOLVERS = "l1", "l2", "l1_ranking", "l2_ranking"


@pytest.fixture
def sweep_results(monkeypatch):
    """Replaces a sweep's training with random boxes, and records its results by part name."""
    results = {}
    rng = np.random.default_rng(0)

    def evaluate_random_boxes(dataset):
        boxes = [
            np.tile(image.boxes, (20, 1)) + rng.uniform(-10, 10, (20 * len(image.boxes), 4))
            for image in dataset
        ]
        return pj.evaluate(dataset, boxes, ["best_overlap"])["best_overlap"]

    def run_fake_sweep(sweep, workdir, name, progress):
        _, first_solvers, second_solvers, _, test_images, *_ = sweep
        results[name] = {
            f"{first} + {second}": evaluate_random_boxes(test_images[:3])
            for first, second in itertools.product(first_solvers, second_solvers)
        }
        return results[name]

    monkeypatch.setattr(cascade_sweep, "run_sweep", run_fake_sweep)
    return results


def test_cascade_sweep_figures_match_evaluations(
    run_script,
    sweep_results,
    written_figures,
    assert_panels,
    compute_iou_curve,
    compute_count_curve,
    shapes_dir,
    tmp_path,
):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "sizes": 36, "seeds": 1}
    process = run_script("cascade_sweep.py", **flags)
    assert process.returncode == 0, process.stderr
    evaluations = sweep_results["K36_seed0"]
    counts = 1, 10, 100, 1000
    assert written_figures["fig5"].legends[0].get_texts()[0].get_text() == "K = 36"
    pair_labels = written_figures["fig5"].axes[0].get_yticklabels()
    assert [label.get_text() for label in pair_labels] == list(evaluations)
    for axes, count in zip(written_figures["fig5"].axes, counts, strict=True):
        aucs = [100 * evaluation.average_best_overlap(count) for evaluation in evaluations.values()]
        assert axes.get_title() == f"d2 = {count:,}"
        assert list(axes.lines[0].get_xdata()) == pytest.approx(aucs)

    paper_evaluation = evaluations["l1 + l1"]
    by_class = paper_evaluation.per_class()
    pairs = [f"{solver} + {solver}" for solver in SOLVERS]
    expected_figures = {
        "fig6": {
            f"d2 = {count:,}": {"K = 36": compute_iou_curve(paper_evaluation, count)}
            for count in counts
        },
        "fig7": {
            "K = 36": {pair: compute_count_curve(evaluations[pair], 0.5, 1000) for pair in pairs}
        },
        "fig8": {name: {"K = 36": compute_iou_curve(by_class[name], 1000)} for name in by_class},
        "fig9": {
            name: {"K = 36": compute_count_curve(by_class[name], 0.5, 1000)} for name in by_class
        },
    }
    for name, expected_panels in expected_figures.items():
        assert_panels(written_figures[name], expected_panels)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_plots")
def test_cascade_sweep_solver_pair_matches_separate_training(run_script, shapes_dir, tmp_path):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path / "runs", "sizes": 36, "seeds": 1}
    process = run_script("cascade_sweep.py", **flags, **SMALL_PAPER)
    assert process.returncode == 0, process.stderr
    lines = [[cell.strip() for cell in line.split("|")] for line in process.stdout.splitlines()]
    rows = {cells[2]: cells[3:7] for cells in lines if cells[1:2] == ["36"]}
    assert len(rows) == 16

    settings = SMALL_PAPER | {"nms_rounds": 4, "stage2_solver": "l2_ranking"}
    model = pj.train(
        shapes_dir, tmp_path / "model", jax.random.key(0), method="cascade_paper", settings=settings
    )
    dataset = pj.read_voc(shapes_dir, "test")
    evaluations = pj.evaluate(dataset, [pj.propose(image.path, model).boxes for image in dataset])
    aucs = map(evaluations["best_overlap"].average_best_overlap, (1, 10, 100, 1000))
    assert rows["l1 + l2_ranking"] == [f"{100 * auc:.1f} ± 0.0" for auc in aucs]


def test_class_specific_figure_matches_evaluations(
    run_script,
    sweep_results,
    written_figures,
    assert_panels,
    compute_iou_curve,
    shapes_dir,
    tmp_path,
):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "sizes": [36, 121]}
    process = run_script("class_specific.py", **flags, each_of="tall,wide")
    assert process.returncode == 0, process.stderr
    expected_panels = {"tall": {}, "wide": {}}
    for name, size_count in itertools.product(expected_panels, (36, 121)):
        (evaluation,) = sweep_results[f"K{size_count}_{name}"].values()
        assert set(evaluation.classes) == {name}
        expected_panels[name][f"K = {size_count}"] = compute_iou_curve(evaluation, 1000)
    assert_panels(written_figures["fig3"], expected_panels)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_plots")
def test_class_specific_one_class_trains_its_cascade(run_script, shapes_dir, tmp_path):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "sizes": 36, "each_of": "tall"}
    process = run_script("class_specific.py", **flags, **SMALL_PAPER)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout.splitlines()[-2].split("|")[2]) >= 90
    assert set(np.load(tmp_path / "K36_tall.npz")["classes0"]) == {"tall"}


def test_cascade_speed_table_and_figure_match_timings(
    run_script, written_figures, shapes_dir, tmp_path, monkeypatch
):
    def compute_fake_timing(settings, paths):
        return {"mean": 10 * settings.filter_size + settings.segments, "deviation": len(paths)}

    monkeypatch.setattr(cascade_speed, "measure_latency", compute_fake_timing)
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "sizes": 36, "limit": 3}
    process = run_script("cascade_speed.py", **flags, filter_size=[2, 4], segments=[1, 2])
    assert re.search(r"\| 36 +\| 2 +\| 22 ± 3 +\| 42 ± 3 ", process.stdout)
    (axes,) = written_figures["fig4"].axes
    assert axes.get_title() == "K = 36"
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2x2", "4x4"]
    assert [label.get_text() for label in axes.get_legend().get_texts()] == ["R = 1", "R = 2"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[21, 41], [22, 42]]


@pytest.mark.usefixtures("skip_plots")
def test_cascade_speed_untrained_shape_is_timed(run_script, shapes_dir, tmp_path):
    flags = {"data_dir": shapes_dir, "workdir": tmp_path, "sizes": 36, "min_side": 200}
    process = run_script("cascade_speed.py", **flags, filter_size=2, segments=4, limit=2)
    assert process.returncode == 0, process.stderr
    assert re.search(r"\| 2x2 .*\| 36 +\| 4 +\| \d+ ± \d+", process.stdout, re.DOTALL)


@pytest.mark.parametrize("is_stubbed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ablation_steps_match_methods_and_are_cached(
    run_script,
    written_figures,
    assert_panels,
    compute_iou_curve,
    compute_count_curve,
    shapes_dir,
    shapes_model,
    tmp_path,
    monkeypatch,
    is_stubbed,
):
    steps = list(ablation.STEPS)
    if is_stubbed:  # the small cascade compiles much faster than any real step
        steps = ["default"]
        monkeypatch.setattr(ablation, "load_step_model", lambda *_: pj.load(shapes_model, 5000))
    flags = {"data_dir": shapes_dir, "split": "test", "limit": 2, "steps": steps}
    flags |= {"search": "fast", "network": "light", "workdir": tmp_path}
    first_run = run_script("ablation.py", **flags)
    assert first_run.returncode == 0, first_run.stderr
    dataset = pj.read_voc(shapes_dir, "test")[:2]
    archive = np.load(tmp_path / "images0-2.npz")
    count_curves = {}
    iou_curves = {}
    for index, step in enumerate(steps):
        model = ablation.load_step_model(step, "fast", "light", None)
        boxes = [pj.propose(image.path, model).boxes for image in dataset]
        evaluation = pj.evaluate(dataset, boxes, ["dollar"])["dollar"]
        np.testing.assert_allclose(archive[f"step_overlaps{index}"], evaluation.step_overlaps)
        assert evaluation.recall(5000, 0.7) > 0
        assert f"{evaluation.area_under_curve(0.7):.3f}" in first_run.stdout
        count_curves[step] = compute_count_curve(evaluation, 0.7)
        iou_curves[step] = compute_iou_curve(evaluation, 1000)
    assert_panels(written_figures["fig5"], {"IoU 0.7": count_curves, "1,000 proposals": iou_curves})

    second_run = run_script("ablation.py", **flags)
    assert second_run.stdout == first_run.stdout
    assert "Images" not in second_run.stderr
