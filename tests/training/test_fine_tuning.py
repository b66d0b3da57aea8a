"""The loop from proposals to a fine-tuned model, held-out images, and tiles."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from synthetic import SMALL_SETTINGS

import proposal_jax as pj
from proposal_jax.inference.tiling import list_training_views
from proposal_jax.training.held_out import split_held_out


@pytest.mark.parametrize(
    ("image_count", "count", "is_fine_tuning", "expected"),
    [(20, None, True, 4), (9, None, True, 0), (20, None, False, 0), (20, 19, False, 19)],
)
def test_split_held_out_partitions_the_images(
    shapes_dir, image_count, count, is_fine_tuning, expected
):
    dataset = pj.read_voc(shapes_dir, "test")[:image_count]
    background = dataset[0].select_objects(np.zeros(2, bool))
    training_images, held_out = split_held_out([background, *dataset], count, is_fine_tuning)
    assert len(held_out) == expected
    assert training_images == [background, *(image for image in dataset if image not in held_out)]


def test_train_list_at_working_size_learns_small_objects_on_tiles(tmp_path, monkeypatch):
    def record_views(*arguments):
        views = list_training_views(*arguments)
        view_scales.extend(view.scale[0] for view, _ in views)
        return views

    view_scales = []
    monkeypatch.setattr("proposal_jax.training.cascade.trainer.list_training_views", record_views)
    rng = np.random.default_rng(0)
    dataset = []
    for index in range(4):
        pixels = rng.integers(40, 70, (700, 1000, 3), dtype=np.uint8)
        corners = np.mgrid[:5, :3].reshape(2, -1).T * 200 + rng.integers(20, 90, (15, 2))
        for x, y in corners:
            pixels[y : y + 90, x : x + 90] = 220
        Image.fromarray(pixels).save(path := tmp_path / f"{index}.jpg")
        boxes = np.hstack([corners, corners + 90]).tolist()
        dataset.append(pj.Annotation(str(index), path, boxes, ["block"] * 15, [False] * 15))
    lines = []
    options = {"settings": SMALL_SETTINGS, "hold_out": 1, "report": lines.append}
    pj.train(dataset, tmp_path / "model", jax.random.key(0), working_size=1000, **options)
    model = pj.load(tmp_path / "model")
    assert (
        model.working_size
        == json.loads((tmp_path / "model/model.json").read_text())["working_size"]
        == 1000
    )
    assert "a list (3 images" in model.trained_on
    assert float(re.search(r"R0.5@100 (\S+),", lines[-1])[1]) > 0.9
    assert set(view_scales) == {1}  # and not 2, of the whole image


@pytest.mark.slow
def test_propose_export_correct_and_fine_tune_with_defaults_gains(
    shapes_dir, shapes_model, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    dataset = pj.read_voc(shapes_dir, "trainval")[:20]
    for image in dataset:
        shutil.copy(image.path, "photos")
    command = "generate", "photos", f"--method={shapes_model}", "--distinct", "--max_proposals=4"
    assert run_cli(*command, "--output=labels", "--format=yolo")[0] == 0

    # The correction keeps only the tall blocks, which the shipped model cannot know.
    def keep_tall(image):
        return image.select_objects(image.classes == "tall")

    for exported, image in zip(pj.read_yolo("labels", images="photos"), dataset, strict=True):
        assert len(exported.boxes) >= 1
        corners = keep_tall(image).boxes.reshape(2, 2) / exported.size[::-1]
        values = *corners.mean(axis=0), *(corners[1] - corners[0])
        exported.source.write_text(" ".join(map(str, (0, *values))))
    with jax.numpy_dtype_promotion("standard"):  # optax's Muon mixes dtypes
        status, output = run_cli(
            "train", "labels", "--images=photos", "--start=refined", "--output=m"
        )
    assert status == 0
    assert "Step 100 of 100: loss" in output
    before, after = map(float, re.findall(r"AR@10 (\S+),.* on 4 held-out images", output))
    assert after >= before
    test_images = [keep_tall(image) for image in pj.read_voc(shapes_dir, "test")]
    before, after = (
        pj.evaluate_precision(test_images, pj.propose_many([i.path for i in test_images], method))
        for method in ("refined", "m")
    )
    assert after.precision(1) >= max(before.precision(1) + 0.2, 0.9)
