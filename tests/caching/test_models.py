import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import proposal_jax as pj
from proposal_jax import registry
from proposal_jax.caching.models import identify_program, load_cached_model
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY, restore_checkpoint, save_checkpoint
from proposal_jax.networks.backbones.registry import BACKBONES
from proposal_jax.ops.nms import SoftNms


@pytest.fixture
def model_directory(tmp_path):
    return str(shutil.copytree(WEIGHTS_DIRECTORY / "cascade", tmp_path / "model"))


def negate_filters(directory):
    checkpoint = restore_checkpoint(directory)
    arrays = checkpoint.arrays | {"filters": -checkpoint.arrays["filters"]}
    save_checkpoint(dataclasses.replace(checkpoint, arrays=arrays), directory, overwrite=True)


def assert_same_params(actual, expected):
    leaves = (jax.tree.leaves(model.params) for model in (actual, expected))
    for actual_leaf, expected_leaf in zip(*leaves, strict=True):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("contour_symmetry", None), ("refined", {"passes": 1}), ("sas", {"felzenszwalb": True})],
)
def test_load_cached_model_stored_model_is_not_built(method, settings, monkeypatch):
    expected = pj.load(method, settings=settings)
    load_cached_model(method, settings)
    monkeypatch.setattr(registry, "load", lambda *_, **__: pytest.fail("built the model"))
    actual = load_cached_model(method, settings)
    assert_same_params(actual, expected)
    for name, value in vars(expected).items():
        if name in ("features", "candidates", "scorer", "segmenter", "box_regressor"):
            assert (getattr(actual, name) is None) == (value is None)
        elif name != "params":
            assert getattr(actual, name) == value


def test_load_cached_model_retrained_directory_gives_new_weights(model_directory, photo):
    load_cached_model(model_directory)
    stale_model = load_cached_model(model_directory)
    negate_filters(model_directory)
    assert_same_params(load_cached_model(model_directory), pj.load(model_directory))
    with pytest.raises(pj.InputError, match="files changed while the command ran"):
        pj.propose(photo, stale_model)


def test_load_cached_model_directory_damaged_later_raises(model_directory):
    load_cached_model(model_directory)
    shutil.rmtree(f"{model_directory}/arrays/biases")
    registry._call_cached.cache_clear()
    with pytest.raises(pj.InputError, match="missing or damaged"):
        load_cached_model(model_directory)


def test_identify_program_user_code_is_never_identified(monkeypatch):
    model = load_cached_model("sas")
    variants = (
        model,
        model.replace(select=SoftNms(0.1)),
        load_cached_model("sas", {"tighten": not model.settings.tighten}),
    )
    assert len({identify_program(variant) for variant in variants} - {None}) == 3
    for name in ("features", "candidates", "scorer", "select"):
        assert identify_program(model.replace(**{name: min})) is None
    monkeypatch.setitem(BACKBONES, "toy", BACKBONES["vgg16"]._replace(module="toy_backbone:Toy"))
    assert identify_program(load_cached_model("sas")) is None


@pytest.mark.slow
def test_propose_command_filled_cache_neither_builds_nor_compiles(photo, tmp_path, cache_directory):
    program = """
import sys
from proposal_jax.cli.main import main
main()
print(sorted({"flax", "orbax", "proposal_jax.methods.cascade.model"} & sys.modules.keys()))
"""
    Image.fromarray(photo).save(tmp_path / "a.png")
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}
    for count in (10, 2000):
        arguments = "propose", tmp_path / "a.png", "--method=cascade", f"--max_proposals={count}"
        command = [sys.executable, "-c", program, *arguments]
        record, modules = subprocess.check_output(command, env=environment, text=True).splitlines()
        expected = pj.propose(photo, "cascade", count).boxes
        np.testing.assert_allclose(json.loads(record)["boxes"], expected, atol=0.006)
        assert len(list(cache_directory.glob("*proposal_jax*-cache"))) == 1
    assert modules == "[]"
