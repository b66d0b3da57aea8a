"""Runs the scripts in the test process, so that they share imports and compiled programs."""

import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from absl import app, logging
from absl.flags import FLAGS
from absl.testing import flagsaver
from PIL import Image

from lib import SCRIPTS_DIRECTORY, fingerprints, outputs, timing
from proposal_jax.cli.main import main

JAX_OPTIONS = (
    "jax_enable_compilation_cache",
    "jax_persistent_cache_min_compile_time_secs",
    "jax_platforms",
)


def format_flags(flags):
    return [
        f"--{name}={value}" for name, values in flags.items() for value in np.atleast_1d(values)
    ]


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Returns a function like `subprocess.run` for a script. It restores the global state."""
    monkeypatch.setattr(app, "run", lambda script_main: script_main(FLAGS(sys.argv)))
    monkeypatch.setattr(timing, "MIN_TOTAL_SECONDS", 0)
    monkeypatch.setattr(timing, "PROCESS_RUN_COUNT", 1)

    def run_in_process(name, **flags):
        monkeypatch.setattr(sys, "argv", [name, *format_flags(flags)])
        options = {option: jax.config.values[option] for option in JAX_OPTIONS}
        verbosity = logging.get_verbosity()
        returncode = 0
        capsys.readouterr()
        try:
            with flagsaver.flagsaver():
                runpy.run_path(str(SCRIPTS_DIRECTORY / name), run_name="__main__")
        except SystemExit as error:
            print(error.code, file=sys.stderr)
            returncode = 1
        finally:
            logging.set_verbosity(verbosity)
            for option, value in options.items():
                jax.config.update(option, value)
        return subprocess.CompletedProcess(name, returncode, *capsys.readouterr())

    return run_in_process


@pytest.fixture
def launch_script(tmp_path):
    """Returns a function that runs a script in a new interpreter, from an unrelated directory."""
    working_directory = tmp_path / "working_directory"
    (working_directory / "lib").mkdir(parents=True)
    (working_directory / "lib/__init__.py").touch()  # must not shadow the scripts' `lib`

    def run_in_subprocess(name, **flags):
        command = [sys.executable, SCRIPTS_DIRECTORY / name, *format_flags(flags)]
        return subprocess.run(command, cwd=working_directory, capture_output=True, text=True)

    return run_in_subprocess


@pytest.fixture
def timed_commands(monkeypatch):
    """Runs the `proposal-jax` commands that a benchmark times in process, and lists them."""
    commands = []

    def run_command(command, **options):
        commands.append(command[3:])
        assert not main(command[3:])

    monkeypatch.setattr(timing, "subprocess", SimpleNamespace(run=run_command, DEVNULL=None))
    monkeypatch.setattr(timing, "IMAGE_SIZES", {"128x96": (128, 96)})
    return commands


@pytest.fixture
def written_figures(monkeypatch):
    """The figures that the scripts write, by file stem. Each PNG must show colored content."""
    figures = {}
    write_plot = outputs.write_plot

    def record_plot(path, figure):
        write_plot(path, figure)
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        assert pixels.shape[1] > 500
        assert (np.ptp(pixels, axis=2) > 50).sum() > 20  # axes, grids and text are gray
        figures[path.stem] = figure

    monkeypatch.setattr(outputs, "write_plot", record_plot)
    return figures


@pytest.fixture
def skip_plots(monkeypatch):
    """Skips rendering, which dominates the time of a small run."""
    monkeypatch.setattr(outputs, "write_plot", lambda path, figure: None)


@pytest.fixture
def assert_panels():
    """Returns a function that compares a figure with `{title: {legend label: (x, y)}}`."""

    def compare_panels(figure, expected_panels):
        assert [axes.get_title() for axes in figure.axes] == list(expected_panels)
        for axes, expected_curves in zip(figure.axes, expected_panels.values(), strict=True):
            legend = axes.get_legend() or figure.legends[0]
            assert [text.get_text() for text in legend.get_texts()] == list(expected_curves)
            legend_colors = [handle.get_color() for handle in legend.legend_handles]
            assert legend_colors == [line.get_color() for line in axes.lines]
            for line, expected_curve in zip(axes.lines, expected_curves.values(), strict=True):
                np.testing.assert_allclose(line.get_xydata().T, expected_curve)

    return compare_panels


@pytest.fixture
def compute_iou_curve():
    """Returns a reference for the curve of recall against IoU."""
    ious = [percent / 100 for percent in range(50, 101, 5)]
    return lambda evaluation, count: (ious, [evaluation.recall(count, iou) for iou in ious])


@pytest.fixture
def compute_count_curve():
    """Returns a reference for the curve of recall against the proposal count."""

    def compute_curve(evaluation, iou, max_count=5000):
        all_counts = 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000
        counts = [count for count in all_counts if count <= max_count]
        return counts, [evaluation.recall(count, iou) for count in counts]

    return compute_curve


@pytest.fixture
def writable_dir(shapes_dir, tmp_path):
    """A copy of the shapes data set, with a `val` split of two images of trainval."""
    directory = shutil.copytree(shapes_dir, tmp_path / "copy")
    (directory / "ImageSets/Main/val.txt").write_text("000\n001\n")
    return directory


@pytest.fixture
def change_library_versions(monkeypatch):
    """Returns a function that changes the code fingerprint."""
    return lambda: monkeypatch.setattr(fingerprints, "_get_library_versions", lambda: ["jax 99"])


@pytest.fixture
def forbid_calls(monkeypatch):
    """Returns a function that makes any call of `module.name` fail the test."""

    def replace_function(module, name):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail(f"{name} was called"))

    return replace_function
