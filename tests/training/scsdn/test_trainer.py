import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.checkpoints.scsdn import save_network
from proposal_jax.core.settings import apply_overrides
from proposal_jax.data.bsds import read_bsds, read_symmax
from proposal_jax.networks.backbones.base import init_backbone_params
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.networks.scsdn.settings import BRANCHES, SCSDN_PRESETS, ScsdnSettings
from proposal_jax.registry import load_backbone
from proposal_jax.training.scsdn.datasets import read_training_examples
from proposal_jax.training.scsdn.trainer import get_active_branch, train_branches
from proposal_jax.utils.progress import no_progress

SCRIPT_PATH = Path(__file__).parents[3] / "experiments" / "train_scsdn.py"
FAST_SETTINGS = {"crop": 64, "batch_size": 2, "pool": 3, "reuse": 2}


def train_params(examples, checkpoint_directory, settings, backbone_params=None):
    backbone_params = backbone_params or load_backbone("mobilenet_v3")
    key = jax.random.key(0)
    with jax.numpy_dtype_promotion("standard"):  # optax's Adam mixes dtypes
        return train_branches(
            examples, backbone_params, settings, key, checkpoint_directory, 10**6, no_progress
        )


def build_command(data_directories, workdir, **overrides):
    bsds_directory, symmax_directory = data_directories
    flags = {"bsds_dir": bsds_directory, "symmax_dir": symmax_directory, "workdir": workdir}
    flags |= FAST_SETTINGS | {"turns": "40,40,30,30", "save_every": 25} | overrides
    return [sys.executable, SCRIPT_PATH, *(f"--{name}={value}" for name, value in flags.items())]


@pytest.fixture(scope="module")
def uninterrupted_network(boundary_directories, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    subprocess.run(build_command(boundary_directories, workdir), check=True)
    return workdir / "network"


def test_get_active_branch_uneven_phases_alternates():
    phase_lengths = (3, 2, 0, 1, 2)
    counters = {name: itertools.count() for name in BRANCHES}
    expected = [
        (name, next(counters[name]))
        for name, length in zip(itertools.cycle(BRANCHES), phase_lengths)
        for _ in range(length)
    ]
    assert [get_active_branch(phase_lengths, step) for step in range(8)] == expected


def test_training_examples_any_preset_keep_test_images_from_symmetry(boundary_directories):
    test_ids = {example.id for example in read_symmax(*boundary_directories[::-1], "test")}
    for settings in SCSDN_PRESETS.values():
        examples, _ = read_training_examples(settings, *boundary_directories)
        dependencies = examples["symmetry"] + ([] if settings.frozen else examples["contour"])
        assert not test_ids & {example.id for example in dependencies}
    with pytest.raises(pj.InputError, match="SYMMAX300's test images"):
        apply_overrides(SCSDN_PRESETS["paper"], {"contours_on_val": True})


@pytest.mark.slow
def test_train_branches_frozen_backbone_isolates_symmetry(boundary_directories, tmp_path):
    settings = ScsdnSettings(**FAST_SETTINGS, turns=(2, 2, 2, 2))
    examples, _ = read_training_examples(settings, *boundary_directories)
    full_run = train_params(examples, tmp_path / "a", settings)
    examples["contour"] = examples["contour"][:2]
    subset_run = train_params(examples, tmp_path / "b", settings)
    jax.tree.map(np.testing.assert_array_equal, full_run["symmetry"], subset_run["symmetry"])
    assert not np.array_equal(full_run["contour"]["fusion"], subset_run["contour"]["fusion"])


@pytest.mark.slow
def test_train_branches_paper_preset_updates_and_saves_backbone(boundary_directories, tmp_path):
    overrides = {"crop": 32, "turns": (3,), "weight_decay": 0}
    settings = apply_overrides(SCSDN_PRESETS["paper"], overrides)
    examples, _ = read_training_examples(settings, *boundary_directories)
    init_params = jax.jit(init_backbone_params, static_argnums=0)
    initial = init_params(build_backbone("vgg16"), jax.random.key(1))
    params = train_params(examples, tmp_path / "state", settings, initial)
    trained = params["trunk"]
    assert not np.array_equal(trained["features.0"]["kernel"], initial["features.0"]["kernel"])
    assert params["contour"]["fusion_bias"].any()
    assert not params["symmetry"]["fusion_bias"].any()
    save_network(params, settings, "bars", tmp_path / "network", overwrite=False)
    network = pj.load_network(tmp_path / "network", trunk_dir=tmp_path / "unused")
    jax.tree.map(np.testing.assert_array_equal, network.params, params)


@pytest.mark.slow
def test_script_synthetic_data_trains_both_branches(boundary_directories, uninterrupted_network):
    example = read_bsds(boundary_directories[0], "val")[0]
    contour_mask = example.ground_truth[0]
    axis_mask = read_symmax(*boundary_directories[::-1], "test")[0].ground_truth[0]
    maps = pj.contour_and_symmetry(example.image, uninterrupted_network, working_size=80)
    assert maps.contour[contour_mask].mean() > 0.5
    assert maps.contour[axis_mask].mean() < 0.25
    assert maps.symmetry[axis_mask].mean() > 0.5
    assert maps.symmetry[contour_mask].mean() < 0.25


@pytest.mark.slow
def test_script_killed_run_resumes_to_same_network(
    boundary_directories, uninterrupted_network, tmp_path
):
    command = build_command(boundary_directories, tmp_path)
    with subprocess.Popen(command) as process:
        # The second checkpoint's directory appears while it is being written.
        while process.poll() is None and not list(tmp_path.glob("checkpoints/training_state/50*")):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "network").exists()
    other_run = subprocess.run([*command, "--seed=1"], capture_output=True, text=True)
    assert other_run.returncode == 1
    assert "seed is [0, 1], but the checkpoint was written with [0, 0]" in other_run.stderr
    resumed_run = subprocess.run(command, capture_output=True, text=True)
    assert resumed_run.returncode == 0
    assert "0/140" not in resumed_run.stderr
    actual = restore_checkpoint(tmp_path / "network").arrays
    expected = restore_checkpoint(uninterrupted_network).arrays
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.slow
def test_script_two_devices_matches_one_device(boundary_directories, tmp_path):
    # Plain SGD, since Adam would amplify the rounding of gradients that are nearly zero.
    overrides = {"optimiser": "sgd", "contour_rate": 1e-3}
    settings = ScsdnSettings(**FAST_SETTINGS, **overrides, turns=(4,))
    examples, _ = read_training_examples(settings, *boundary_directories)
    expected = train_params(examples, tmp_path / "one_device", settings)["contour"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = build_command(boundary_directories, tmp_path, **overrides, turns=4)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "on 2 device" in result.stderr
    actual = pj.load_network(tmp_path / "network").params["contour"]
    assert abs(actual["fusion_bias"][0]) > 0.003
    # Rounding can flip a ReLU. A gradient summed wrongly over devices would be off by 0.0015.
    jax.tree.map(lambda *arrays: np.testing.assert_allclose(*arrays, atol=5e-4), actual, expected)
