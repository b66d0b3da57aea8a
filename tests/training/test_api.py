import shutil

import jax
import numpy as np
import pytest
from synthetic import SMALL_SETTINGS, write_coco

import proposal_jax as pj
from proposal_jax.checkpoints.io import restore_checkpoint


def evaluate_on_test_split(model, data_directory):
    dataset = pj.read_voc(data_directory, "test")
    results = pj.propose_many([image.path for image in dataset], model)
    return pj.evaluate(dataset, (proposals.boxes for proposals in results))["best_overlap"]


def test_train_default_method_recalls_test_objects(shapes_model, shapes_dir):
    assert evaluate_on_test_split(shapes_model, shapes_dir).recall(10, 0.5) >= 0.9
    assert "shapes trainval (60 images" in pj.load(shapes_model).trained_on


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage1_solver", "stage2_solver", "segments"),
    [("l1", "l2_ranking", 1), ("l2_ranking", "l1", 2), ("l1_ranking", "l1_ranking", 4)],
)
def test_train_paper_variant_recalls_test_objects(
    shapes_dir, tmp_path, stage1_solver, stage2_solver, segments, monkeypatch
):
    monkeypatch.setattr("proposal_jax.training.cascade.trainer._PAIR_COUNT", 2000)
    settings = {
        "stage1_solver": stage1_solver,
        "stage2_solver": stage2_solver,
        "segments": segments,
        "min_side": 20,
        "negatives": 600,
        "resolution": 128,
        "filter_size": 4,
        "stage1_cost": 0.1,
    }
    model = pj.train(
        shapes_dir, tmp_path / "m", jax.random.key(0), method="cascade_paper", settings=settings
    )
    assert evaluate_on_test_split(model, shapes_dir).recall(10, 0.5) >= 0.8


@pytest.mark.slow
def test_train_one_class_ranks_it_first(shapes_dir, tmp_path):
    settings = SMALL_SETTINGS | {"classes": ["tall"]}
    model = pj.train(shapes_dir, tmp_path / "m", jax.random.key(0), settings=settings)
    evaluations = evaluate_on_test_split(model, shapes_dir).per_class()
    assert evaluations["tall"].recall(1, 0.5) >= 0.8
    assert evaluations["wide"].recall(1, 0.5) <= 0.1


@pytest.mark.slow
def test_train_one_class_skips_images_without_it(shapes_dir, tmp_path):
    data_directory = shutil.copytree(shapes_dir, tmp_path / "data")
    for index in range(5):
        path = data_directory / "Annotations" / f"{index:03}.xml"
        path.write_text(path.read_text().replace("tall", "other"))
    settings = SMALL_SETTINGS | {"classes": ["tall"]}
    model = pj.train(data_directory, tmp_path / "m", jax.random.key(0), settings=settings)
    assert "(55 images" in model.trained_on


@pytest.mark.slow
def test_train_same_key_gives_same_model(shapes_model, shapes_dir, tmp_path):
    def train_filters(seed):
        pj.train(
            shapes_dir,
            tmp_path / "m",
            jax.random.key(seed),
            settings=SMALL_SETTINGS,
            overwrite=True,
        )
        return restore_checkpoint(tmp_path / "m").arrays["filters"]

    expected = restore_checkpoint(shapes_model).arrays["filters"]
    np.testing.assert_array_equal(train_filters(0), expected)
    assert not np.array_equal(train_filters(1), expected)
    assert "key [0, 1]" in pj.load(tmp_path / "m").trained_on  # not the cached first model


def test_train_coco_file_matches_voc_directory(shapes_model, shapes_dir, tmp_path):
    crowd = {"image_id": 0, "bbox": [0, 0, 99, 99], "iscrowd": 1}
    empty = {"image_id": 1, "bbox": [9, 9, 0, 0]}
    path = write_coco(tmp_path / "a.json", pj.read_voc(shapes_dir, "trainval"), [crowd, empty])
    images = shapes_dir / "JPEGImages"
    model = pj.train(
        path, tmp_path / "m", jax.random.key(0), images=images, settings=SMALL_SETTINGS
    )
    assert "box labels of a.json (60 images" in model.trained_on
    actual = restore_checkpoint(tmp_path / "m").arrays["filters"]
    expected = restore_checkpoint(shapes_model).arrays["filters"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_train_with_start_updates_only_filters_with_examples(shapes_model, shapes_dir, tmp_path):
    settings = {"classes": ["tall"]}
    key = jax.random.key(1)
    model = pj.train(shapes_dir, tmp_path / "m", key, start=shapes_model, settings=settings)
    assert model.trained_on.endswith(f", after {pj.load(shapes_model).trained_on}")
    tuned = restore_checkpoint(tmp_path / "m").arrays
    initial = restore_checkpoint(shapes_model).arrays
    was_trained = initial["trained"]
    update_norms = np.abs(tuned["filters"] - initial["filters"])[was_trained].sum(axis=(1, 2, 3))
    initial_norms = np.abs(initial["filters"])[was_trained].sum(axis=(1, 2, 3))
    assert (update_norms == 0).any()
    assert (update_norms > 0).any()
    assert (update_norms < initial_norms / 2).all()
    is_unchanged = was_trained & (tuned["calibration"] == initial["calibration"]).all(axis=1)
    assert is_unchanged.any()
    assert tuned["trained"][was_trained].all()
    np.testing.assert_array_equal(tuned["filters"][is_unchanged], initial["filters"][is_unchanged])
    assert evaluate_on_test_split(model, shapes_dir).recall(10, 0.5) >= 0.9  # both classes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["cat"]}, "no object has class 'cat'; choose from tall, wide"),
        ({"min_positives": 5000}, "too few objects"),
        ({"etta": 1}, "unknown setting 'etta'"),
    ],
)
def test_train_invalid_settings_raises_without_output(shapes_dir, tmp_path, settings, message):
    with pytest.raises(pj.InputError, match=message):
        pj.train(shapes_dir, tmp_path / "m", jax.random.key(0), settings=SMALL_SETTINGS | settings)
    assert not list(tmp_path.iterdir())


def test_train_unreadable_image_names_file(shapes_dir, tmp_path):
    data_directory = shutil.copytree(shapes_dir, tmp_path / "data")
    (data_directory / "JPEGImages/003.jpg").write_bytes(b"")
    with pytest.raises(pj.InputError, match=r"003\.jpg: the file is empty"):
        pj.train(data_directory, tmp_path / "m", jax.random.key(0), settings=SMALL_SETTINGS)
