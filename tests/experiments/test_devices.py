"""check_devices.py."""

import json
import sys

import pytest

import proposal_jax as pj
from lib import devices, timing
from lib.datasets import DatasetSpec


@pytest.mark.slow
def test_check_devices_small_model_reports_every_measurement(
    run_script, shapes_dir, shapes_model, tmp_path
):
    process = run_script(
        "check_devices.py",
        methods=shapes_model,
        output=tmp_path / "a.json",
        data_dir=shapes_dir,
        limit=3,
    )
    assert process.returncode == 0, process.stderr
    assert "| ok " in process.stdout
    (row,) = json.loads((tmp_path / "a.json").read_text())["device_checks"]
    assert all(row[name] > 0 for name in devices.MEASUREMENTS)
    assert row["boxes as on the CPU"] == 1
    dataset = pj.read_voc(shapes_dir, "test")[:3]
    proposals = [pj.propose(image.path, shapes_model) for image in dataset]
    evaluation = pj.evaluate(dataset, proposals)["best_overlap"]
    for count in (100, 1000):
        expected = pytest.approx(evaluation.average_recall(count))
        assert row[f"AR@{count}"] == row[f"AR@{count} on the CPU"] == expected
    assert row["hardware"] == timing.describe_hardware()


def test_check_method_other_working_directory_child_imports_lib(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").touch()  # must not shadow the scripts' `lib`
    monkeypatch.chdir(tmp_path)
    row = devices.check_method("sas", 300, image_paths=["a.jpg"], batch_size=1, trunk_dir=None)
    assert row["hardware"] == timing.describe_hardware()
    assert row["status"].startswith("failed with exit status 1: error: a.jpg")


def test_check_devices_failed_child_keeps_results_and_continues(run_script, tmp_path, monkeypatch):
    program = "import sys; open(sys.argv[2], 'w').write('{\"batch\": 7}\\n{'); sys.exit('OOM')"
    monkeypatch.setattr(devices, "_CHILD_COMMAND", [sys.executable, "-c", program])
    process = run_script("check_devices.py", methods="sas,cascade", output=tmp_path / "a.json")
    assert process.returncode == 1
    assert "failed or timed out: sas, cascade" in process.stderr
    rows = json.loads((tmp_path / "a.json").read_text())["device_checks"]
    expected = 7, None, "failed with exit status 1: OOM"
    assert [(row["batch"], row["propose, ms"], row["status"]) for row in rows] == [expected] * 2


def test_check_devices_blocked_child_reports_timeout(run_script, monkeypatch):
    program = "import threading; threading.Event().wait()"
    monkeypatch.setattr(devices, "_CHILD_COMMAND", [sys.executable, "-c", program])
    process = run_script("check_devices.py", methods="sas", timeout=0.1)
    assert process.returncode == 1
    assert "timed out after 0.1 s" in process.stdout


def test_check_method_failure_on_cpu_keeps_device_results(monkeypatch):
    program = """
import os, sys
if "measure_recall" in sys.argv[1]:
    sys.exit(os.environ["JAX_PLATFORMS"])
open(sys.argv[2], "w").write('{"AR@100": 0.5}\\n')
"""
    monkeypatch.setattr(devices, "_CHILD_COMMAND", [sys.executable, "-c", program])
    row = devices.check_method("sas", 300, DatasetSpec("voc", "test"), trunk_dir=None)
    assert (row["AR@100"], row["AR@100 on the CPU"]) == (0.5, None)
    assert row["status"] == "on the CPU: failed with exit status 1: cpu"
