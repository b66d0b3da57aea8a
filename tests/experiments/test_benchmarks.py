"""benchmark.py, benchmark_maps.py, benchmark_stages.py and benchmark_inputs.py."""

import json
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import proposal_jax as pj
from lib import baselines, map_benchmark, roofline, timing
from proposal_jax.checkpoints.io import restore_checkpoint, save_checkpoint
from proposal_jax.utils.parallel import get_core_count


def write_fake_peer(path, version="0"):
    """Writes an executable that responds like opencv_peer.py, and reports 2 seconds per image."""
    path.write_text(
        f"#!{sys.executable}\n"
        "import json, sys\n"
        "if sys.argv[2] == '--version':\n"
        f"    sys.exit(print(open({str(path)!r} + '.version').read()))\n"
        "import numpy\n"
        "count = len(json.load(open(sys.argv[2]))['paths'])\n"
        "numpy.savez(sys.argv[3], boxes=[[0, 0, 1, 1]] * count, counts=[1] * count,\n"
        "            seconds=2 * count, version='0')\n"
    )
    path.chmod(0o755)
    Path(f"{path}.version").write_text(version)
    return path


def parse_table(text):
    """Returns the rows of the only Markdown table in `text`."""
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in cells] for cells in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.parametrize("batch_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_benchmark_peer_time_divided_by_core_count_and_cached(
    run_script, timed_commands, forbid_calls, shapes_dir, shapes_model, tmp_path, batch_size
):
    flags = {"data_dir": shapes_dir, "methods": shapes_model, "limit": 3}
    flags |= {"peer_python": write_fake_peer(tmp_path / "peer")}
    flags |= {"peers": ["selective_search", "prior"], "max_proposals": 5000, "counts": 5000}
    flags |= {"batches": batch_size, "workdir": tmp_path, "output": tmp_path / "out.json"}
    first_run = run_script("benchmark.py", **flags)
    assert first_run.returncode == 0, first_run.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    model_row, peer_row, prior_row = report["throughput"]
    assert model_row["R0.5@1000"] == 1
    assert peer_row["R0.5@1000"] == 0
    assert peer_row["ms"] == pytest.approx(2000 / get_core_count())
    assert model_row["times selective_search"] == pytest.approx(peer_row["ms"] / model_row["ms"])
    assert prior_row["AR@10"] < model_row["AR@10"]
    assert prior_row["ABO@1000"] > 0.4
    assert f"apply, batch {batch_size}, ms an image" in report["latency"][0]
    assert "Table 1" in first_run.stdout
    assert [command[0] for command in timed_commands] == ["propose", "propose"]

    forbid_calls(baselines, "run_opencv")
    second_run = run_script("benchmark.py", **flags)
    assert second_run.returncode == 0
    assert "Table 1" in second_run.stdout
    # The first run also printed the boxes of the timed command.
    assert first_run.stdout.endswith(second_run.stdout)


def test_benchmark_figures_match_evaluations(
    run_script,
    written_figures,
    assert_panels,
    compute_iou_curve,
    compute_count_curve,
    shapes_dir,
    tmp_path,
    monkeypatch,
):
    dataset = pj.read_voc(shapes_dir, "test")[:2]
    boxes = {
        "sas": [image.boxes + 2 for image in dataset],
        "Blind prior": [image.boxes[:1] + 4 for image in dataset],
    }
    for function, name, seconds in (("run_model", "sas", 1), ("run_prior", "Blind prior", 3)):
        result = baselines.BenchmarkResult(boxes[name], seconds)
        monkeypatch.setattr(baselines, function, lambda *_, result=result: result)
    monkeypatch.setattr(baselines, "compile_model", lambda *_: None)
    flags = {"data_dir": shapes_dir, "limit": 2, "workdir": tmp_path, "latency": False}
    process = run_script("benchmark.py", **flags, methods="sas", peers="prior")
    assert process.returncode == 0, process.stderr
    assert {path.stem for path in tmp_path.glob("top1000/*.png")} == set(written_figures)

    evaluations = {
        name: pj.evaluate(dataset, boxes[name], ["best_overlap", "dollar"]) for name in boxes
    }
    count_panels = {
        f"IoU {iou}": {
            name: compute_count_curve(evaluations[name]["dollar"], iou, 1000) for name in boxes
        }
        for iou in (0.5, 0.6, 0.7)
    }
    iou_panels = {
        f"{count:,} proposals": {
            name: compute_iou_curve(evaluations[name]["dollar"], count) for name in boxes
        }
        for count in (100, 500, 1000)
    }
    assert_panels(written_figures["by_count"], count_panels)
    assert_panels(written_figures["by_iou"], iou_panels)

    for axes, count in zip(written_figures["recall_time"].axes, (100, 1000), strict=True):
        expected_points = {
            name: (milliseconds, evaluations[name]["best_overlap"].average_recall(count))
            for name, milliseconds in (("sas", 500), ("Blind prior", 1500))
        }
        assert axes.get_title() == f"Top {count:,} boxes"
        assert {label.get_text(): label.xy for label in axes.texts} == expected_points
        assert [tuple(line.get_xydata()[0]) for line in axes.lines] == [*expected_points.values()]

    example_rows = np.reshape(written_figures["examples"].axes, (2, 2))
    for row, name in zip(example_rows, boxes, strict=True):
        assert row[0].get_ylabel() == name
        for axes, image, image_boxes in zip(row, dataset, boxes[name], strict=True):
            expected = pj.draw_matches(image.path, image_boxes, image.boxes, 0.7)
            np.testing.assert_array_equal(axes.images[0].get_array(), expected)


@pytest.mark.parametrize(
    "change", ["data", "model", "peer_python", "bing_model", "training data", "code"]
)
def test_benchmark_changed_input_never_reuses_timings(
    run_script, change_library_versions, writable_dir, shapes_model, tmp_path, monkeypatch, change
):
    calls = []
    model_directory = shutil.copytree(shapes_model, tmp_path / "model")

    def record_call(*arguments):
        calls.append(arguments)
        return baselines.BenchmarkResult([np.array([[0.0, 0, 9, 9]])], 1)

    for name in ("run_model", "run_opencv", "run_prior"):
        monkeypatch.setattr(baselines, name, record_call)
    monkeypatch.setattr("lib.method_benchmark._plot_figures", lambda *_: {})
    (tmp_path / "bing").mkdir()
    flags = {"data_dir": writable_dir, "limit": 1, "workdir": tmp_path, "latency": False}
    flags |= {"methods": model_directory, "peers": ["bing", "prior"], "max_proposals": 10}
    flags |= {"peer_python": write_fake_peer(tmp_path / "peer"), "bing_model": tmp_path / "bing"}
    assert run_script("benchmark.py", **flags).returncode == 0
    assert len(calls) == 3

    if change == "code":
        change_library_versions()
        assert run_script("benchmark.py", **flags).returncode == 0
        assert len(calls) == 6
        return
    if change == "model":
        checkpoint = restore_checkpoint(model_directory)
        checkpoint.arrays["biases"] = checkpoint.arrays["biases"] + 1
        save_checkpoint(checkpoint, model_directory, overwrite=True)
    elif change == "peer_python":
        write_fake_peer(tmp_path / "peer", version="1")
    elif change == "bing_model":
        (tmp_path / "bing/weights").write_text("1")
    else:
        path = writable_dir / "JPEGImages" / ("060.jpg" if change == "data" else "000.jpg")
        path.write_bytes(path.read_bytes() + b"\0")
    assert f"different configuration: {change} is " in run_script("benchmark.py", **flags).stderr


def test_benchmark_allowed_overlap_is_recorded(run_script, writable_dir, tmp_path):
    flags = {"data_dir": writable_dir, "split": "val", "methods": "", "peers": "prior"}
    output_path = tmp_path / "a.json"
    process = run_script("benchmark.py", **flags, allow_train_overlap=True, output=output_path)
    assert process.stdout.startswith("Blind prior: 2 of the 2 evaluation images")
    assert json.loads(output_path.read_text())["train_overlap"] == {"Blind prior": 2}


def test_benchmark_bing_without_model_rejected(run_script, shapes_dir):
    process = run_script("benchmark.py", data_dir=shapes_dir, peer_python=sys.executable)
    assert "--bing_model=: expected the directory" in process.stderr


class FakeNetwork:
    """Has the interface of a network, with maps that compile instantly."""

    params = 255.0

    def apply(self, params, images, sizes):
        return images[..., 0].astype(jnp.float32) / params, jnp.zeros(images.shape[:3])


def test_benchmark_maps_fixed_durations_reported_per_image(run_script, shapes_dir, monkeypatch):
    image_path = shapes_dir / "JPEGImages/000.jpg"
    image_shapes = []

    def measure_fixed_seconds(function, *arguments):
        function(*arguments)
        return 0.5

    def measure_command(*arguments):
        assert arguments[:3] == ("maps", image_path, "--network=light")
        return {"command, cold, s": 7}

    monkeypatch.setattr(map_benchmark, "load_network", lambda name: FakeNetwork())
    monkeypatch.setattr(map_benchmark, "_TIMED_ROUND_COUNT", 1)
    monkeypatch.setattr(
        map_benchmark,
        "contour_and_symmetry",
        lambda path, network: image_shapes.append(pj.read_image(path).shape),
    )
    monkeypatch.setattr(timing, "IMAGE_SIZES", {"128x96": (128, 96)})
    monkeypatch.setattr(timing, "measure_seconds", measure_fixed_seconds)
    monkeypatch.setattr(timing, "measure_command_seconds", measure_command)
    process = run_script("benchmark_maps.py", photo=image_path, networks="light", batch_size=2)
    (row,) = parse_table(process.stdout)
    assert row.pop("network") == "light"
    assert {name: float(value) for name, value in row.items()} == {
        "both maps, ms": 250,
        "contours alone, ms": 250,
        "thin, ms": 250,
        "128x96, ms": 500,
        "command, cold, s": 7,
    }
    assert set(image_shapes) == {(96, 128, 3)}


def test_benchmark_stages_small_model_reports_every_stage(
    run_script, shapes_dir, shapes_model, monkeypatch
):
    monkeypatch.setattr(roofline, "measure_peak", lambda: roofline.DevicePeak(3e9, 2e9))
    image_path = shapes_dir / "JPEGImages/000.jpg"
    process = run_script("benchmark_stages.py", photo=image_path, methods=shapes_model)
    assert f"jax {jax.__version__}. Peak: 3 GFLOP/s and 2 GB/s" in process.stdout
    rows = parse_table(process.stdout)
    assert [row["stage"] for row in rows] == ["features", "candidates", "score", "select"]
    assert {row["method"] for row in rows} == {str(shapes_model)}


@pytest.mark.slow
def test_benchmark_inputs_tiles_case_reports_both_counts(run_script, shapes_dir):
    process = run_script("benchmark_inputs.py", data_dir=shapes_dir, cases="tiles")
    assert re.findall(r"([\d,]+) boxes, s +\| \d", process.stdout) == ["20,000", "100,000"]


def test_benchmark_startup_table_relates_commands_to_jax_alone(
    run_script, timed_commands, shapes_dir, shapes_model, monkeypatch
):
    monkeypatch.setattr(timing, "measure_jax_startup_seconds", lambda: 0.001)
    image_path = next((shapes_dir / "JPEGImages").iterdir())
    process = run_script("benchmark_startup.py", photo=image_path, methods=shapes_model)
    assert process.returncode == 0, process.stderr
    assert timed_commands == [["propose", str(image_path), f"--method={shapes_model}"]] * 2
    rows = [line.split("|") for line in process.stdout.splitlines() if line.startswith("|")][2:]
    values = {row[1].strip(): float(row[2]) for row in rows}
    assert values["128x96, ms"] > 0
    for name in ("command, cold", "command, cached"):
        expected = 1000 * values[f"{name}, s"]
        assert values[f"{name}, times JAX alone"] == pytest.approx(expected, rel=0.01, abs=1)
