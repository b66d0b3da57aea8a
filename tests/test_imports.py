"""Each directory is one layer, and imports point only to lower layers."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PURE_LAYERS = ["errors", "forking", "ops", "core", "networks", "methods"]
LAYERS = [
    *PURE_LAYERS,
    *("utils", "data", "checkpoints", "registry", "caching", "inference", "evaluation"),
    *("training", "proposal_files", "visualization", "__init__", "cli", "__main__"),
]
HOST_LIBRARIES = {"PIL", "absl", "argparse", "cv2", "json", "orbax", "pathlib", "skimage", "tqdm"}


@pytest.fixture(scope="module")
def imports():
    """What each module imports, anywhere in it: our modules in full, and other top-level names."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("proposal_jax/**/*.py")
    }

    def resolve_names(node):
        for alias in node.names:
            base = getattr(node, "module", alias.name)
            options = (name for name in (f"{base}.{alias.name}", base) if name in paths)
            yield next(options, base.split(".")[0])

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in resolve_names(node)
        }
        for module, path in paths.items()
    }


def get_layer(module):
    return [*module.split("."), "__init__"][1]


def test_imports_every_module_points_to_lower_layers(imports):
    assert {get_layer(module) for module in imports} == set(LAYERS)
    upward = [
        (module, name)
        for module, names in imports.items()
        for name in names & imports.keys()
        if LAYERS.index(get_layer(name)) > LAYERS.index(get_layer(module))
    ]
    assert upward == []


def test_imports_within_layers_have_no_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


def test_imports_pure_layers_use_no_host_library(imports):
    for module, names in imports.items():
        assert get_layer(module) not in PURE_LAYERS or not names & HOST_LIBRARIES, module


def test_imports_package_never_uses_experiments_lib(imports):
    assert [module for module, names in imports.items() if "lib" in names] == []


def test_package_root_has_at_most_eight_modules():
    assert len(list(ROOT.glob("proposal_jax/*.py"))) <= 8


def test_import_package_has_no_side_effects_and_no_heavy_dependency():
    program = """
import sys
import jax
from absl import flags
before = dict(jax.config.values), set(flags.FLAGS)
import proposal_jax.cli.main
assert before == (dict(jax.config.values), set(flags.FLAGS))
heavy = {"flax", "huggingface_hub", "matplotlib", "optax", "orbax", "scipy", "skimage"}
heavy &= sys.modules.keys()
assert not heavy, heavy
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "", "")
