"""Loading through the registries, and adding a method or a backbone as one module and one row."""

import json
import shutil

import jax
import numpy as np
import pytest
from synthetic import SMALL_SETTINGS
from toy_backbone import register_toy_backbone
from toy_method import ToySettings

import proposal_jax as pj
from proposal_jax.checkpoints import pretrained
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY, restore_checkpoint
from proposal_jax.checkpoints.scsdn import save_network
from proposal_jax.methods.refined.params import flatten_head, init_head_params
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.networks.scsdn.settings import ScsdnSettings
from proposal_jax.registry import METHODS, MethodSpec, build_model, load_backbone
from proposal_jax.training.scsdn.datasets import read_training_examples
from proposal_jax.training.scsdn.trainer import train_branches
from proposal_jax.utils.progress import no_progress


@pytest.fixture
def toy_method(monkeypatch):
    spec = MethodSpec(
        "toy",
        ToySettings(),
        "toy_method:build_toy_model",
        "toy_method:train_toy_model",
        architecture_fields=("box_count",),
    )
    monkeypatch.setitem(METHODS, "toy", spec)


@pytest.fixture
def toy_weights_directory(monkeypatch, tmp_path):
    register_toy_backbone(monkeypatch, tmp_path)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes dtypes
        yield tmp_path


def test_method_registry_new_row_trains_loads_and_proposes(toy_method, shapes_dir, tmp_path):
    pj.train(shapes_dir, tmp_path / "m", jax.random.key(0), method="toy", settings={"box_count": 2})
    model = pj.load(tmp_path / "m")
    assert model.settings == ToySettings(2)
    image = pj.read_voc(shapes_dir, "trainval")[0]
    np.testing.assert_allclose(pj.propose(image.path, model).boxes, image.boxes)


def test_method_registry_new_row_fine_tunes(toy_method, shapes_dir, tmp_path):
    key = jax.random.key(0)
    initial = pj.train(shapes_dir, tmp_path / "a", key, method="toy")
    tuned = pj.train(shapes_dir, tmp_path / "b", key, split="test", start=tmp_path / "a")
    new_boxes = pj.read_voc(shapes_dir, "test")[0].boxes
    np.testing.assert_allclose(tuned.params[:2], (initial.params[:2] + new_boxes) / 2)
    with pytest.raises(pj.InputError, match="box_count is 5, but the model was trained with 3"):
        pj.train(shapes_dir, tmp_path / "c", key, start=tmp_path / "a", settings={"box_count": 5})


def test_backbone_registry_new_row_serves_scsdn(
    toy_weights_directory, boundary_directories, tmp_path
):
    settings = ScsdnSettings(trunk="toy", turns=(2,), crop=32, batch_size=1, optimiser="sgd")
    examples, trained_on = read_training_examples(settings, *boundary_directories)
    backbone_params = load_backbone("toy", toy_weights_directory)
    params = train_branches(
        examples, backbone_params, settings, jax.random.key(0), tmp_path / "c", 9, no_progress
    )
    assert params["contour"]["fusion_bias"].any()
    assert params["contour"]["buffer16"]["kernel"].shape == (1, 1, 3, 6)
    save_network(params, settings, trained_on, tmp_path / "network", overwrite=False)

    network = pj.load_network(tmp_path / "network", trunk_dir=toy_weights_directory)
    assert network.architecture_name == "toy"
    jax.tree.map(np.testing.assert_array_equal, network.params, params | {"trunk": backbone_params})
    image = examples["contour"][0].image
    maps = pj.contour_and_symmetry(image, network, working_size=80)
    assert maps.contour.shape == image.shape[:2]
    assert maps.contour.std() > 0


def test_backbone_registry_new_row_traces_refined(toy_weights_directory):
    backbone = build_backbone("toy")
    shapes = jax.eval_shape(lambda: init_head_params(backbone, jax.random.key(0)))
    assert shapes["neck"]["lateral32"]["kernel"].shape == (3, 128)
    head_arrays = flatten_head(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes))
    arrays = restore_checkpoint(WEIGHTS_DIRECTORY / "cascade").arrays | head_arrays
    settings = pj.RefinedSettings(backbone="toy", input_side=64)
    model = build_model(settings, arrays, trunk_dir=toy_weights_directory)
    image = np.zeros((64, 64, 3), np.uint8)
    features = jax.eval_shape(model.features, model.params, image, np.int32([64, 64]))
    assert features.pyramid.boxes.shape == (8 * 8 + 4 * 4 + 2 * 2, 4)


@pytest.mark.slow
def test_backbone_registry_new_row_serves_refined(toy_weights_directory, shapes_dir, tmp_path):
    settings = SMALL_SETTINGS | {
        "backbone": "toy",
        "input_side": 96,
        "step_images": 2,
        "epochs": 0.1,
    }
    options = {"method": "refined", "settings": settings, "trunk_dir": toy_weights_directory}
    pj.train(shapes_dir, tmp_path / "m", jax.random.key(0), **options)
    metadata = json.loads((tmp_path / "m/model.json").read_text())
    assert metadata["settings"]["backbone"] == "toy"
    model = pj.load(tmp_path / "m", trunk_dir=toy_weights_directory)
    assert model.params["judge"]["out"]["kernel"].any()
    assert len(pj.propose(pj.read_voc(shapes_dir, "test")[0].path, model)) >= 50


@pytest.mark.parametrize(
    ("settings_type", "name"), [(pj.RefinedSettings, "backbone"), (ScsdnSettings, "trunk")]
)
def test_settings_unknown_backbone_lists_names(settings_type, name):
    with pytest.raises(pj.InputError, match=f"{name} must be one of .*vgg16.*, not 'alexnet'"):
        settings_type(**{name: "alexnet"})


def test_trained_model_other_backbone_raises(shapes_dir, tmp_path):
    overrides = {"backbone": "vgg16"}
    with pytest.raises(pj.InputError, match="changing backbone needs training"):
        pj.load("refined", settings=overrides)
    with pytest.raises(pj.InputError, match="fine-tuning cannot change backbone"):
        pj.train(shapes_dir, tmp_path / "m", jax.random.key(0), start="refined", settings=overrides)


def test_load_with_settings_reads_backbone_once(monkeypatch):
    backbone_params = load_backbone("mobilenet_v3")
    read_names = []

    def record_read(name, directory):
        read_names.append(name)
        return backbone_params

    monkeypatch.setattr(pretrained, "load_pretrained_backbone", record_read)
    assert pj.load("refined", settings={"variants": 123}).settings.variants == 123
    assert read_names == ["mobilenet_v3"]


def test_load_refined_equal_settings_share_jit_cache_key(tmp_path):
    copy_directory = shutil.copytree(WEIGHTS_DIRECTORY / "refined", tmp_path / "copy")
    expected = jax.tree.structure(pj.load("refined"))
    assert jax.tree.structure(pj.load(copy_directory)) == expected
    assert hash(pj.load(copy_directory).scorer) == hash(pj.load("refined").scorer)
    assert pj.load("refined", settings={"passes": 1}).candidates != pj.load("refined").candidates


def test_load_missing_backbone_error_omits_model_path(tmp_path):
    with pytest.raises(pj.InputError, match=r"has no model\.safetensors") as caught:
        pj.load("refined", trunk_dir=tmp_path)
    assert "model.json" not in str(caught.value)


def test_load_network_shipped_equals_validated_copy(network_name, tmp_path):
    copy_directory = shutil.copytree(WEIGHTS_DIRECTORY / f"scsdn_{network_name}", tmp_path / "copy")
    expected = jax.tree.structure(pj.load_network(copy_directory))
    assert jax.tree.structure(pj.load_network(network_name)) == expected
