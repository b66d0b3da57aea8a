"""Behavior that all the scripts share: help, error reporting, and checks before any work."""

import re

import numpy as np
import pytest
from absl import app
from absl.flags import FLAGS
from PIL import Image

from lib import (
    SCRIPTS_DIRECTORY,
    ablation,
    boundary_benchmark,
    cascade_sweep,
    devices,
    evaluation_run,
    timing,
)

ABSL_SCRIPTS = sorted(
    path.name for path in SCRIPTS_DIRECTORY.glob("*.py") if "absl" in path.read_text()
)


@pytest.mark.parametrize("name", ABSL_SCRIPTS)
def test_help_every_script_lists_all_flags(run_script, monkeypatch, name):
    library_flags = set(FLAGS)
    help_texts = []
    script_flags = set()

    def capture_help(main):
        help_texts.append(FLAGS.main_module_help())  # what --help prints
        script_flags.update(set(FLAGS) - library_flags)

    monkeypatch.setattr(app, "run", capture_help)
    run_script(name)
    assert script_flags
    assert set(re.findall(r"^  --(?:\[no\])?(\w+):", help_texts[0], re.MULTILINE)) == script_flags


def test_voc07_unknown_split_reports_one_line(launch_script, shapes_dir, tmp_path):
    process = launch_script("voc07.py", data_dir=shapes_dir, workdir=tmp_path, split="tset")
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1
    assert "tset.txt: no such split; choose from test, trainval, all" in process.stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("voc07.py", {"split": "val", "method": "MODEL"}),
        ("voc07.py", {"split": "val", "train_split": "trainval"}),
        ("unseen.py", {"split": "trainval", "classes": "tall"}),
        ("benchmark.py", {"split": "val", "methods": "MODEL"}),
        ("benchmark.py", {"split": "val", "methods": "", "peers": "prior"}),
        ("cascade_sweep.py", {"split": "all"}),
        ("class_specific.py", {"split": "trainval", "each_of": "tall"}),
    ],
)
def test_script_training_images_rejected_before_work(
    run_script, writable_dir, shapes_model, tmp_path, name, flags
):
    flags = {key: shapes_model if value == "MODEL" else value for key, value in flags.items()}
    process = run_script(name, data_dir=writable_dir, workdir=tmp_path / "run", **flags)
    assert re.fullmatch(r"error: .*: \d+ of the \d+ .* --allow_train_overlap\n", process.stderr)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name",
    [
        "voc07.py",
        "unseen.py",
        "benchmark.py",
        "ablation.py",
        "cascade_speed.py",
        "cascade_sweep.py",
        "class_specific.py",
    ],
)
def test_script_box_outside_image_rejected_before_work(run_script, writable_dir, tmp_path, name):
    path = writable_dir / "Annotations/060.xml"
    path.write_text(re.sub(r"<xmax>\d+", "<xmax>900", path.read_text()))
    process = run_script(name, data_dir=writable_dir, split="test", workdir=tmp_path / "run")
    assert re.fullmatch(r"error: .*060\.jpg.*900.*\n", process.stderr)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("voc07.py", "metrics.json"),
        ("voc07.py", "recall_count.png"),
        ("voc07.py", "model.training.json"),
        ("benchmark.py", "output.json"),
        ("benchmark.py", "top1000/examples.png"),
        ("benchmark.py", "cascade_calls.npz"),
        ("boundaries.py", "contour.json"),
        ("boundaries.py", "contour.png"),
        ("ablation.py", "fig5.png"),
        ("cascade_speed.py", "tables.md"),
        ("cascade_sweep.py", "fig9.png"),
        ("class_specific.py", "fig3.png"),
        ("check_devices.py", "output.json"),
    ],
)
def test_script_unrelated_file_rejected_before_work(
    run_script, forbid_calls, shapes_dir, boundary_directories, tmp_path, name, file_name
):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".png":
        Image.new("RGB", (4, 4)).save(path)
    elif path.suffix == ".npz":
        np.savez(path, boxes=[1])
    else:
        path.write_text('{"results": [0.9]}')
    content = path.read_bytes()
    forbid_calls(evaluation_run, "train")
    forbid_calls(timing, "measure_seconds")
    forbid_calls(cascade_sweep, "run_sweep")
    forbid_calls(ablation, "run_ablation")
    forbid_calls(devices, "check_method")
    forbid_calls(boundary_benchmark, "contour_and_symmetry")
    workdir_flags = {"workdir": tmp_path, "overwrite": True}
    voc_flags = workdir_flags | {"data_dir": shapes_dir, "split": "test"}
    flags = {
        "voc07.py": voc_flags | {"train": True},
        "benchmark.py": voc_flags | {"methods": "cascade", "output": tmp_path / "output.json"},
        "boundaries.py": workdir_flags | {"bsds_dir": boundary_directories[0]},
        "ablation.py": voc_flags | {"steps": "sas"},
        "class_specific.py": voc_flags | {"each_of": "tall"},
        "check_devices.py": {"output": path},
    }.get(name, voc_flags)
    assert f"{path}: exists and is not" in run_script(name, **flags).stderr
    assert path.read_bytes() == content
