"""Annotations that do not fit their images, through `train` and `evaluate`."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

import proposal_jax as pj


def write_dataset(directory, boxes, size=(160, 120), orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (160, 120)).save(directory / "a.jpg", exif=exif)
    stated = dict(zip(("width", "height"), size, strict=False))
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", **stated}],
        "annotations": [{"image_id": 1, "bbox": box} for box in boxes],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return directory / "labels.json"


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[10, 10, 20, 20]], (320, 240)), "is 160x120, but its annotation says 320x240"),
        (([[10, 10, 20, 20]], (160, 120), 6), "is 120x160, but its annotation says 160x120.*EXIF"),
        (([[100, 80, 200, 100]], ()), r"\(160x120\) has the box \(100, 80, 300, 180\)"),
        (([[-40, 10, 80, 20]],), r"has the box \(-40, 10, 40, 30\)"),
        (([[0.1, 0.2, 0.5, 0.5]],), "not normalized"),
        (([[70, 50, 100, 80]] * 4,), "corners.*4 of 4 boxes"),
    ],
)
def test_validator_mismatched_annotations_are_refused_naming_the_file(
    tmp_path, command, arguments, message
):
    path = write_dataset(tmp_path, *arguments)
    with pytest.raises(pj.InputError, match=rf"labels\.json: image a\.jpg .*{message}"):
        if command == "train":
            pj.train(path, tmp_path / "model", jax.random.key(0), images=tmp_path)
        else:
            pj.evaluate(pj.read_coco(path, tmp_path), [[[0, 0, 9, 9]]])


def test_evaluate_box_slightly_outside_is_clipped_and_counted(tmp_path, caplog):
    path = write_dataset(tmp_path, [[150, 100, 20, 20], [0, 0, 9, 9]])
    result = pj.evaluate(pj.read_coco(path, tmp_path), [[[150, 100, 160, 120]]])["best_overlap"]
    assert result.recall(1, 1.0) == 0.5
    assert "Clipped 1 of 2 ground-truth boxes" in caplog.text


def test_evaluate_proposals_image_size_replaces_the_files(tmp_path):
    dataset = pj.read_coco(write_dataset(tmp_path, [[0, 0, 9, 9]], orientation=6), tmp_path)
    unrotated = pj.Proposals(np.float32([[0, 0, 9, 9]]), np.zeros(1), (120, 160))
    assert pj.evaluate(dataset, [unrotated])["best_overlap"].recall(1) == 1
