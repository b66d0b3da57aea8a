"""Resumes two training checkpoints that release 0.4.0 wrote, and compares with its final arrays."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.checkpoints.training_state import restore_latest_step
from proposal_jax.core.params import flatten_tree
from proposal_jax.methods.refined.params import unflatten_head
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.networks.scsdn.settings import ScsdnSettings
from proposal_jax.registry import load_backbone
from proposal_jax.training.refined.trainer import train_head
from proposal_jax.training.scsdn.datasets import read_training_examples
from proposal_jax.training.scsdn.trainer import train_branches

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TRAINING_DIRECTORY = STORED_DIRECTORY / "format_1_training"


@pytest.fixture(autouse=True)
def standard_dtype_promotion():
    """optax mixes dtypes."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def resume_scsdn(request, directory, progress):
    settings = ScsdnSettings(crop=64, batch_size=2, pool=3, reuse=2, turns=(2, 2, 2, 2))
    examples, _ = read_training_examples(settings, *request.getfixturevalue("boundary_directories"))
    backbone_params = load_backbone("mobilenet_v3")
    key = jax.random.key(0)
    return train_branches(examples, backbone_params, settings, key, directory, 100, progress)


def resume_refined(request, directory, progress):
    # The run fine-tuned a head pruned to ten channels per layer, so that its state compresses.
    arrays = restore_checkpoint(STORED_DIRECTORY / "format_1/refined").arrays
    initial_params = jax.tree.map(
        lambda array: np.where(np.arange(array.shape[-1]) < 10, array, 0),
        unflatten_head(build_backbone("mobilenet_v3"), arrays),
    )
    settings = pj.RefinedSettings(input_side=96, step_images=2, epochs=0.4)
    dataset = pj.read_voc(request.getfixturevalue("shapes_dir"), "test")
    backbone_params = load_backbone("mobilenet_v3")
    key = jax.random.key(0)
    return train_head(dataset, settings, backbone_params, initial_params, key, directory, progress)


@pytest.mark.parametrize(
    ("family", "step", "backbone_setting"),
    [("scsdn", 3, {"trunk": "light"}), ("refined", 2, {"backbone": "mobilenet_v3"})],
)
def test_restore_latest_step_format_1_is_migrated(family, step, backbone_setting, tmp_path):
    shutil.unpack_archive(TRAINING_DIRECTORY / f"{family}.zip", tmp_path)
    saved = restore_latest_step(tmp_path, [])
    assert saved.step == step
    assert saved.checkpoint.family == family
    assert backbone_setting.items() <= saved.checkpoint.settings.items()
    assert "input_checksum" in saved.checkpoint.settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "resume_run", "expected_steps"),
    [("scsdn", resume_scsdn, [3, 4, 5, 6, 7]), ("refined", resume_refined, [2, 3])],
)
def test_training_format_1_checkpoint_resumes_to_recorded_result(
    family, resume_run, expected_steps, request, tmp_path
):
    executed_steps = []

    def record_steps(steps, description, step_count):
        executed_steps.extend(steps)
        return executed_steps

    shutil.unpack_archive(TRAINING_DIRECTORY / f"{family}.zip", tmp_path)
    actual = flatten_tree(resume_run(request, tmp_path, record_steps))
    assert executed_steps == expected_steps
    with np.load(TRAINING_DIRECTORY / f"{family}_final.npz") as expected:
        errors = [np.abs(actual[name] - array).ravel() for name, array in expected.items()]
    # Another CPU rounds differently, and Adam amplifies that where a gradient is nearly zero.
    learning_rate = {"scsdn": 0.02, "refined": 0.0025 / 4}[family]
    assert np.concatenate(errors).mean() < learning_rate / 1000
