"""Installs the project over Colab's packages, and with the lowest versions that it allows."""

import configparser
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COLAB_PYTHON = "3.13"
COLAB_REQUIREMENTS = ROOT / "tests" / "colab-requirements.txt"

NOTEBOOK_PROGRAM = """
import nbclient
import nbformat

notebook = nbformat.read("tour.ipynb", 4)
nbclient.execute(notebook, kernel_name="python3")
nbformat.write(notebook, "tour.ipynb")
"""

NOTEBOOK_CHECKS = """
assert pj.__file__.startswith(sys.prefix), pj.__file__
assert evaluations["custom"].recall(20, 0.5) > evaluations["cascade"].recall(20, 0.5)
assert len(pj.propose(image, "refined")) >= 50
assert len(crops) >= 23 and losses[-1] < losses[0]
"""

SMOKE_PROGRAM = """
from pathlib import Path

import jax
import numpy as np
import tifffile
from PIL import Image
from skimage import data
from synthetic import SMALL_SETTINGS, write_12_bit_tiff, write_coco, write_shapes

import proposal_jax as pj
from proposal_jax.cli.main import main
from proposal_jax.evaluation import plots
from proposal_jax.registry import METHODS

photo = data.astronaut()  # as in the tour, so that both tests share compiled programs
for method in sorted(METHODS.keys() - {"contour_symmetry_vgg16"}):
    proposals = pj.propose(photo, method)
    assert len(proposals) >= 50 and np.isfinite(proposals.scores).all(), method
assert np.any(np.asarray(pj.draw(photo, proposals[:10])) != photo)

shapes = write_shapes(Path("shapes"))
pj.train(shapes, "model", jax.random.key(0), settings=SMALL_SETTINGS)
main(["generate", "shapes", "--split=test", "--method=model", "--output=shapes.proposals"])
dataset = pj.read_voc(shapes, "test")
with pj.ProposalFile("shapes.proposals") as stored:
    boxes = [stored[annotation.path.stem].boxes for annotation in dataset]
result = pj.evaluate(dataset, boxes)["best_overlap"]
assert result.recall(100, 0.5) > 0.9

curves = {"model": plots.compute_count_curve(result, 0.5)}
plots.plot_panels({"shapes": curves}, plots.COUNT_LABEL, "Recall").savefig("recall.png")

Image.fromarray(photo).save("photo.avif")
assert np.abs(pj.read_image("photo.avif").astype(int) - photo).mean() < 5

tifffile.imwrite("float.tif", photo / np.float32(255), compression="lzw", photometric="rgb")
np.testing.assert_array_equal(pj.read_image("float.tif"), photo)
write_12_bit_tiff("packed.tif", photo[..., 0].astype(np.uint16) << 4)
np.testing.assert_array_equal(pj.read_image("packed.tif")[..., 0], photo[..., 0])
annotations = pj.read_coco(write_coco(Path("shapes.json"), dataset), shapes / "JPEGImages")
np.testing.assert_array_equal(annotations[0].boxes, dataset[0].boxes)
pj.generate("shapes", "labels", "model", 2, split="test", format="yolo", masks=True)
assert len(pj.read_yolo("labels", images=shapes / "JPEGImages")[0].boxes) == 2
"""


def run_command(*command, cwd=None, **variables):
    """Returns stdout. The command does not inherit PYTHONPATH, which could expose the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    completed = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=900
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def run_uv(*arguments):
    return run_command(sys.executable, "-m", "uv", *arguments)


def find_interpreter(version):
    """The path of `python<version>`. Without one the test is skipped, or fails if CI is set."""
    if executable := shutil.which(f"python{version}"):
        # A pyenv shim obeys .python-version unless PYENV_VERSION overrides it.
        completed = subprocess.run(
            [executable, "-c", "import sys; print(sys.executable)"],
            env=os.environ | {"PYENV_VERSION": version},
            capture_output=True,
            text=True,
        )
        if completed.returncode == 0:
            return completed.stdout.strip()
    message = f"no working python{version} is on PATH"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def create_environment(version, directory):
    """Returns the interpreter of a new virtual environment, which has only pip."""
    run_uv("venv", "--seed", "--python", find_interpreter(version), directory)
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def get_installed_versions(python):
    packages = json.loads(run_uv("pip", "list", "--python", python, "--format=json"))
    return {canonicalize_name(package["name"]): package["version"] for package in packages}


def pin_lower_bound(requirement):
    """Turns `name>=1.2` into `name==1.2`."""
    bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    assert len(bounds) == 1, f"{requirement} in setup.cfg must have one lower bound"
    return f"{requirement.name}=={bounds[0]}"


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the checkout, since a build writes into its source tree.

    It has the name of a clone, so `import proposal_jax` in `tmp_path` finds a namespace package.
    """
    directory = tmp_path / "proposal_jax"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "proposal_jax", directory / "proposal_jax", ignore=ignore)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    return directory


def test_tour_on_colab_versions_upgrades_only_flax_and_runs(source_directory, tmp_path):
    python = create_environment(COLAB_PYTHON, tmp_path / "environment")
    run_uv("pip", "install", "--python", python, "-r", COLAB_REQUIREMENTS, "ipykernel", "nbclient")
    preinstalled = get_installed_versions(python)

    # The notebook's own cell installs the project, with pip, as it does in Colab.
    notebook = nbformat.read(ROOT / "experiments" / "tour.ipynb", 4)
    [install_cell] = [cell for cell in notebook.cells if 'SOURCE = ""' in cell.source]
    assignment = f"SOURCE = {str(source_directory)!r}"
    install_cell.source = install_cell.source.replace('SOURCE = ""', assignment)
    notebook.cells.append(nbformat.v4.new_code_cell(NOTEBOOK_CHECKS))
    nbformat.write(notebook, tmp_path / "tour.ipynb")
    # JUPYTER_PATH ranks this environment's kernel above any of the user's that has the same name.
    kernel_path = str(tmp_path / "environment" / "share" / "jupyter")
    run_command(python, "-c", NOTEBOOK_PROGRAM, cwd=tmp_path, JUPYTER_PATH=kernel_path)

    # Colab's CUDA plugin matches its jax, and its kernel has imported numpy before the first cell.
    installed = get_installed_versions(python)
    assert {name for name in preinstalled if installed[name] != preinstalled[name]} == {"flax"}
    cells = nbformat.read(tmp_path / "tour.ipynb", 4).cells
    outputs = [
        output.data for cell in cells for output in cell.get("outputs", ()) if "data" in output
    ]
    assert sum("image/png" in output for output in outputs) == 8
    assert sum("| --" in output.get("text/markdown", "") for output in outputs) == 2


def test_package_on_lowest_versions_runs_smoke_program(source_directory, tmp_path):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", "utf-8")
    options = config["options"]
    pins = [
        pin_lower_bound(Requirement(line))
        for line in options["install_requires"].strip().splitlines()
    ]
    version = options["python_requires"].removeprefix(">=")
    python = create_environment(version, tmp_path / "environment")
    run_uv("pip", "install", "--python", python, "--only-binary=:all:", *pins)
    run_uv("pip", "install", "--python", python, "--no-deps", source_directory)

    shutil.copy(ROOT / "tests" / "synthetic.py", tmp_path)
    run_command(python, "-c", SMOKE_PROGRAM, cwd=tmp_path)
