"""`evaluate`'s precision, `compare` and `inspect`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import proposal_jax as pj
from proposal_jax.evaluation import plots


def parse_last_table(text):
    lines = [line for line in text.split("\n\n")[-1].splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def dataset(shapes_dir, shapes_model, tmp_path, monkeypatch):
    """The test split, whose proposals are in the file `native`."""
    monkeypatch.chdir(tmp_path)
    pj.generate(shapes_dir, "native", shapes_model, split="test")
    return pj.read_voc(shapes_dir, "test")


@pytest.fixture
def figures(monkeypatch):
    rendered = []
    render_figure = plots.render_figure
    monkeypatch.setattr(plots, "render_figure", lambda f: rendered.append(f) or render_figure(f))
    return rendered


def test_evaluate_best_score_reproduces_its_row_through_convert(
    run_cli, dataset, shapes_dir, figures
):
    status, output = run_cli("evaluate", "native", shapes_dir, "--split=test", "--plot=out.png")
    assert status == 0
    (best,) = (row for row in parse_last_table(output) if row["best F1"])
    assert run_cli("convert", "native", "--output=kept", f"--min_score={best['min_score']}")[0] == 0
    saved = pj.ProposalFile("kept")
    assert saved.about["later_filters"] == [{"min_score": float(best["min_score"])}]
    precision = pj.evaluate_precision(dataset, saved.values()).precision(1000)
    assert float(best["P0.5"]) == pytest.approx(precision, abs=0.001)
    (axes,) = figures[0].axes
    curves = dict(
        zip((text.get_text() for text in axes.get_legend().texts), axes.lines, strict=True)
    )
    assert list(curves) == ["Precision", "Recall", "F1", "AP"]
    assert max(curves["F1"].get_ydata()) == pytest.approx(float(best["F1"]), abs=0.05)
    assert Image.open("out.png").width > 500


def test_compare_native_and_foreign_files_share_table_and_plot(
    run_cli, dataset, shapes_dir, figures
):
    Path("_$half$").mkdir()
    for image in dataset:
        np.save(f"_$half$/{image.id}.npy", image.boxes[:1])
    status, output = run_cli(
        "compare", "native", "_$half$", "--annotations", shapes_dir, "--split=test"
    )
    assert status == 0
    native, half = parse_last_table(output)
    expected = pj.evaluate(dataset, pj.ProposalFile("native").values())["best_overlap"]
    assert native["AR@100"] == f"{expected.average_recall(100):.3f}"
    assert [half[key] for key in ("AR@10", "P0.5@10", "AP@100")] == ["0.500", "1.00", "-"]
    assert [text.get_text() for text in figures[0].legends[0].texts] == ["native", "_$half$"]
    assert set(figures[0].axes[0].lines[1].get_ydata()) == {0.5}
    assert Path("comparison.png").exists()


def test_inspect_prints_metadata_and_draws_on_the_images(run_cli, dataset, shapes_dir):
    command = "inspect", "native", "--image_count=4", "--draw_count=0"
    status, output = run_cli(*command)
    assert status == 0
    assert "pass --images" in output
    assert json.JSONDecoder().raw_decode(output)[0]["source"]["images"] == 20
    assert "warning" not in run_cli(*command, "--images", shapes_dir / "JPEGImages")[1]
    sheet = np.asarray(Image.open("contact_sheet.png"))
    assert sheet.shape[1] == 2 * 328
    assert np.mean(abs(sheet[:, :, 0].astype(int) - 55) < 15) > 0.5  # the shapes' background

    Image.new("RGB", (5, 5)).save("contact_sheet.png")
    assert "already exists" in run_cli(*command)[0]
