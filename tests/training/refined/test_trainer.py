"""Trains the head on synthetic shapes, which are not in the shipped model's training data."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from synthetic import SMALL_SETTINGS, write_coco

import proposal_jax as pj
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY, restore_checkpoint
from proposal_jax.methods.refined.params import PREDICTOR_PATHS, init_head_params
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.ops.boxes import box_iou
from proposal_jax.training.optimizer import get_muon_dimensions

FAST_SETTINGS = {"input_side": 96, "step_images": 2, "negatives": 300, "positives": 100}


@pytest.fixture(autouse=True)
def standard_dtype_promotion():
    """optax's Muon mixes dtypes."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def test_get_muon_dimensions_head_params_excludes_biases_and_output_layers():
    backbone = build_backbone("mobilenet_v3")
    params = jax.eval_shape(lambda: init_head_params(backbone, jax.random.key(0)))
    dimensions = get_muon_dimensions(PREDICTOR_PATHS, params)
    for module_name, layers in params.items():
        for layer_name, layer in layers.items():
            is_output_layer = layer["bias"].shape in [(5,), (10,)]
            assert dimensions[module_name][layer_name]["bias"] is None
            assert (dimensions[module_name][layer_name]["kernel"] is None) == is_output_layer


@pytest.mark.slow
def test_train_command_from_scratch_improves_iou(shapes_dir, tmp_path, run_cli):
    labels_path = write_coco(tmp_path / "a.json", pj.read_voc(shapes_dir, "trainval"))
    settings = SMALL_SETTINGS | FAST_SETTINGS | {"epochs": 5}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--method=refined", "--images", shapes_dir / "JPEGImages"]
    status, output = run_cli("train", labels_path, "--output", tmp_path / "m", *flags)
    assert status == 0
    assert "box labels of a.json (60 images" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "m"]

    rng = np.random.default_rng(0)
    initial_ious = []
    refined_ious = []
    for image in pj.read_voc(shapes_dir, "test"):
        jittered_boxes = image.boxes + rng.uniform(-9, 9, (2, 4))
        initial_ious.extend(box_iou(image.boxes, jittered_boxes).diagonal())
        refined_boxes = pj.refine(image.path, jittered_boxes, tmp_path / "m", sort=False).boxes
        refined_ious.extend(box_iou(image.boxes, refined_boxes).diagonal())
    assert np.mean(refined_ious) > np.mean(initial_ious) + 0.1


@pytest.mark.slow
def test_train_interrupted_fine_tuning_resumes_exactly(shapes_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("proposal_jax.training.refined.trainer._SAVE_EVERY", 2)

    def fine_tune_kernel(name, interrupt_step=None, **overrides):
        def interrupt_training(steps, description, step_count):
            for step in steps:
                if description.startswith("Training on") and step == interrupt_step:
                    raise KeyboardInterrupt
                yield step

        settings = FAST_SETTINGS | {"epochs": 0.2} | overrides
        options = {"start": "refined", "settings": settings, "progress": interrupt_training}
        pj.train(shapes_dir, tmp_path / name, jax.random.key(0), **options)
        return restore_checkpoint(tmp_path / name).arrays["judge-join-kernel"].astype(float)

    expected = fine_tune_kernel("uninterrupted")
    initial = restore_checkpoint(WEIGHTS_DIRECTORY / "refined").arrays["judge-join-kernel"]
    assert 0 < np.abs(expected - initial).mean() < np.abs(initial).mean() / 10
    with pytest.raises(KeyboardInterrupt):
        fine_tune_kernel("interrupted", interrupt_step=3)
    with pytest.raises(pj.InputError, match=r"epochs is 1\.0, but the checkpoint .* with 0\.2"):
        fine_tune_kernel("interrupted", epochs=1)
    np.testing.assert_array_equal(fine_tune_kernel("interrupted", interrupt_step=0), expected)


@pytest.mark.slow
def test_train_head_sharded_batch_equals_one_image_per_thread(shapes_dir):
    program = """
import contextlib, sys
import jax, numpy as np, optax
import proposal_jax as pj
from proposal_jax.ops.platform import assume_accelerator
from proposal_jax.training.refined import trainer

def run_one_step(train_step, state, *arguments):
    results.append(train_step(state, 1))
    return state

results = []
trainer.run_training_loop = run_one_step
trainer.build_optimizer = lambda *_: optax.sgd(1.0)  # the update is then the gradient
params = pj.load("refined").params
head = jax.device_get({name: params[name] for name in ("neck", "judge")})
settings = pj.RefinedSettings(input_side=64, step_images=4)
dataset = pj.read_voc(sys.argv[1], "test")
for context in (contextlib.nullcontext(), assume_accelerator()):
    with context:
        trainer.train_head(dataset, settings, params["trunk"], head, jax.random.key(0), None, None)
assert [len(loss.devices()) for _, loss in results] == [1, 2]
np.testing.assert_allclose(results[1][1], results[0][1], rtol=1e-4)
initial, expected, actual = (
    np.concatenate(jax.tree.leaves(jax.device_get(tree)), axis=None)
    for tree in (head, results[0][0].params, results[1][0].params)
)
assert np.linalg.norm(actual - expected) < np.linalg.norm(expected - initial) / 100
"""
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, "-c", program, shapes_dir]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
