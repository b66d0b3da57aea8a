"""How `evaluate` pairs a saved file's boxes with annotated images."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

import proposal_jax as pj
from proposal_jax.proposal_files.reader import pair_proposals

LEFT_EDGES = {"1": 10, "2": 50, "3": 90}


def write_annotations(name, file_names, ids=(1, 2, 3), size=(160, 120)):
    images = [
        {"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]}
        for image_id, file_name in zip(ids, file_names, strict=True)
    ]
    objects = [
        {"id": index + 1, "image_id": image["id"], "category_id": 1, "bbox": [left, 20, 60, 50]}
        for index, image in enumerate(images)
        for left in [LEFT_EDGES.get(Path(image["file_name"]).stem, 0)]
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "box"}]}
    Path(name).write_text(json.dumps(content))
    return name


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for stem, left in LEFT_EDGES.items():
        pixels = np.full((120, 160, 3), 30, np.uint8)
        pixels[20:70, left : left + 60] = 220, 180, 40
        Image.fromarray(pixels).save(f"images/{stem}.jpg")


def run_generate(run_cli, *arguments):
    return run_cli("generate", *arguments, "--method=cascade")


@pytest.mark.parametrize("output", ["out.proposals", "out.json", "out.mat"])
def test_pair_proposals_shifted_ids_pairs_by_file_name(run_cli, output):
    run_generate(run_cli, "images", f"--output={output}")
    dataset = pj.read_coco(
        write_annotations("annotations.json", ["2.jpg", "3.jpg", "1.jpg"]), "images"
    )
    for image, actual in zip(
        dataset, pair_proposals(dataset, Path(output)).iterate_proposals(), strict=True
    ):
        np.testing.assert_allclose(actual.boxes, pj.propose(image.path, "cascade").boxes, atol=0.51)


def test_pair_proposals_repeated_file_names_pair_by_directory(run_cli):
    for stem, name in zip("123", ("a/x/0.jpg", "b/x/0.jpg", "b/y/0.jpg"), strict=True):
        Path("tree", name).parent.mkdir(parents=True)
        Path(f"images/{stem}.jpg").rename(Path("tree", name))
    run_generate(run_cli, "tree", "--output=out")
    annotation_path = write_annotations("annotations.json", ["b/y/0.jpg", "a/x/0.jpg", "b/x/0.jpg"])
    dataset = pj.read_coco(annotation_path, "tree")
    for image, actual in zip(
        dataset, pair_proposals(dataset, Path("out")).iterate_proposals(), strict=True
    ):
        np.testing.assert_array_equal(actual.boxes, pj.propose(image.path, "cascade").boxes)


@pytest.mark.parametrize(
    ("file_names", "size", "message"),
    [
        (["1.jpg", "8.jpg", "9.jpg"], (160, 120), "image 2 is images/2.jpg, but .* is 8.jpg"),
        (["val/1.jpg", "val/2.jpg", "val/3.jpg"], (160, 120), "images/1.jpg, but .* is val/1.jpg"),
        (["1.jpg", "2.jpg", "3.jpg"], (320, 240), "is 160x120, but its annotation says 320x240"),
    ],
)
def test_evaluate_other_split_with_same_ids_is_refused(run_cli, file_names, size, message):
    annotation_path = write_annotations("train.json", ["1.jpg", "2.jpg", "3.jpg"])
    run_generate(run_cli, annotation_path, "--images=images", "--output=out")
    status, _ = run_cli("evaluate", "out", write_annotations("val.json", file_names, size=size))
    assert re.search(message, status)


def test_evaluate_unreadable_images_are_counted(run_cli):
    Path("images/2.jpg").write_bytes(b"")
    run_generate(run_cli, "images", "--output=out")
    status, output = run_cli(
        "evaluate", "out", write_annotations("a.json", ["1.jpg", "2.jpg", "3.jpg"])
    )
    assert status == 0
    assert "records 1 of the images as unreadable" in output


def test_pair_proposals_results_without_scores_keep_their_order():
    results = [{"image_id": 1, "bbox": [left, 0, 9, 9]} for left in (5, 1, 3)]
    Path("external.json").write_text(json.dumps(results))
    dataset = pj.read_coco(write_annotations("a.json", ["1.jpg", "2.jpg", "3.jpg"]), "images")
    proposals, missing_count, _ = pair_proposals(dataset, Path("external.json"))
    assert next(proposals()).boxes[:, 0].tolist() == [5, 1, 3]
    assert missing_count == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"image_id": 1, "bbox": [300, 200, 90, 90]}]', "span 390x290, but the image is 160x120"),
        ('[{"image_id": 1, "bbox": [0.1, 0.1, 0.4, 0.4]}]', "span 0.5x0.5"),
        ("[" * 10**6, "nested too deeply"),
    ],
    ids=["larger", "normalized", "deep"],
)
def test_evaluate_unusable_results_name_the_cause(run_cli, content, message):
    Path("external.json").write_text(content)
    annotation_path = write_annotations("a.json", ["1.jpg", "2.jpg", "3.jpg"])
    assert message in run_cli("evaluate", "external.json", annotation_path)[0]


@pytest.mark.parametrize("ids", [("1", "2", "3"), (1, "2", -3)])
def test_generate_coco_results_keep_json_type_of_ids(run_cli, ids):
    annotation_path = write_annotations("a.json", ["1.jpg", "2.jpg", "3.jpg"], ids)
    run_generate(run_cli, annotation_path, "--images=images", "--output=native")
    run_cli("convert", "native", "--output=out.json")
    results = json.loads(Path("out.json").read_text())
    assert tuple(dict.fromkeys(result["image_id"] for result in results)) == ids


def test_pair_proposals_id_equal_to_repeated_file_name_pairs_one_image():
    Path("external.json").write_text(json.dumps([{"image_id": 1, "bbox": [5, 5, 9, 9]}]))
    annotation_path = write_annotations("a.json", ["a/1.jpg", "b/1.jpg", "c/1.jpg"], (3, 1, 2))
    dataset = pj.read_coco(annotation_path, "images")
    proposals, missing_count, _ = pair_proposals(dataset, Path("external.json"))
    assert list(map(len, proposals())) == [0, 1, 0]
    assert missing_count == 2


def test_pair_proposals_mat_with_float_ids_pairs_by_id():
    boxes = np.empty((1, 2), object)
    boxes[0, 0] = np.float64([[1, 31, 9, 39]])
    boxes[0, 1] = np.float64([[1, 11, 9, 19]])
    scipy.io.savemat("external.mat", {"boxes": boxes, "images": [3.0, 1.0]})
    dataset = pj.read_coco(write_annotations("a.json", ["a.jpg", "b.jpg", "c.jpg"]), "images")
    proposals = pair_proposals(dataset, Path("external.mat")).iterate_proposals()
    assert [entry.boxes[:, 0].tolist() for entry in proposals] == [[10], [], [30]]
