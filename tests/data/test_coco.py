import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from references import make_random_boxes

import proposal_jax as pj

COUNTS = [1, 10, 100]


def make_content():
    return {
        "images": [{"id": 9, "file_name": "b.jpg"}, {"id": 2, "file_name": "sub/ü.jpg"}],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [
            {"id": 1, "image_id": 9, "category_id": 7, "bbox": [1.5, 2, 10, 20]},
            {"id": 2, "image_id": 9.0, "category_id": 7, "bbox": [0, 0, 5, 5], "iscrowd": 1},
        ],
    }


def write_json(content, directory, encoding="utf-8"):
    (directory / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    return directory / "a.json"


def compute_pycocotools_recalls(path, dataset, proposals):
    ground_truth = COCO(str(path))
    category = ground_truth.getCatIds()[0]
    results = [
        {
            "image_id": int(image.id),
            "category_id": category,
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "score": -rank,
        }
        for image, boxes in zip(dataset, proposals, strict=True)
        for rank, (x0, y0, x1, y1) in enumerate(boxes.tolist())
    ]
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.params.useCats = 0
    evaluator.params.maxDets = COUNTS
    evaluator.params.areaRng = [[0, 1e10]]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["recall"][:, 0, 0].mean(axis=0)


def assert_equals_pycocotools(path, images):
    rng = np.random.default_rng(0)
    dataset = pj.read_coco(path, images)
    proposals = []
    for image in dataset:
        boxes = np.vstack([image.boxes, [[0, 0, 9, 9]]])[
            rng.integers(len(image.boxes) + 1, size=100)
        ]
        sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        proposals.append((boxes + sides * rng.uniform(-0.2, 0.2, (100, 4))).astype(np.float32))
    actual = pj.evaluate(dataset, proposals, ["coco"])["coco"]
    expected = compute_pycocotools_recalls(path, dataset, proposals)
    assert 0 < expected[0] < expected[-1] < 1
    np.testing.assert_allclose(
        [actual.average_recall(count) for count in COUNTS], expected, atol=1e-12
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_coco_any_encoding_keeps_ids_and_order(tmp_path, encoding):
    first, second = pj.read_coco(write_json(make_content(), tmp_path, encoding), tmp_path)
    assert (first.id, second.id, second.path) == ("9", "2", tmp_path / "sub/ü.jpg")
    assert first.boxes.tolist() == [[1.5, 2, 11.5, 22], [0, 0, 5, 5]]
    assert (first.classes.tolist(), first.difficult.tolist()) == (["cat"] * 2, [False, True])
    assert second.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda content: content["images"].append(content["images"][0]),
            "lists image 9 more than once",
        ),
        (lambda content: content["images"][0].pop("file_name"), "lacks 'file_name'"),
        (lambda content: content.pop("images"), "lists no images"),
        (
            lambda content: content["annotations"][0].update(image_id=5),
            "annotation 1 has image_id 5",
        ),
        (
            lambda content: content["annotations"][0].update(bbox=[1, 2]),
            "annotation 1: bbox must be four",
        ),
        (
            lambda content: content["annotations"][1].update(bbox=[1, 2, -3, 4]),
            "annotation 2: bbox",
        ),
        (lambda content: content["annotations"][1].update(iscrowd="no"), "iscrowd must be 0 or 1"),
    ],
)
def test_read_coco_invalid_content_names_file_and_cause(tmp_path, corrupt, message):
    corrupt(content := make_content())
    with pytest.raises(pj.InputError, match=f"a.json: .*{message}"):
        pj.read_coco(write_json(content, tmp_path), tmp_path)


def test_evaluate_crowded_objects_equals_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    objects = [
        {
            "id": index + 1,
            "image_id": index % 6,
            "category_id": 7,
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "area": 1,
            "iscrowd": int(index % 7 == 0),
        }
        for index, (x0, y0, x1, y1) in enumerate(make_random_boxes(rng, 200).tolist())
    ]
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(7)]
    assert_equals_pycocotools(
        write_json(
            make_content() | {"info": {}, "images": images, "annotations": objects}, tmp_path
        ),
        tmp_path,
    )


def test_evaluate_coco_val_equals_pycocotools(data_dir):
    assert_equals_pycocotools(
        data_dir / "coco/annotations/instances_val2017.json", data_dir / "coco/val2017"
    )


@pytest.mark.parametrize(
    ("fields", "root"),
    [
        ({"file_name": "val2017\\7.jpg"}, "."),
        ({"coco_url": "http://example.invalid/val2017/7.jpg"}, "."),
        ({"coco_url": "http://example.invalid/val2017/7.jpg"}, "val2017"),
        ({"file_name": "7.jpg", "license": float("nan")}, "val2017"),
    ],
)
def test_read_coco_image_entry_of_other_tools_resolves_path(tmp_path, fields, root):
    (tmp_path / "val2017").mkdir()
    path = write_json({"images": [{"id": 7, **fields}]}, tmp_path)
    assert pj.read_coco(path, tmp_path / root)[0].path == tmp_path / "val2017" / "7.jpg"


def test_read_coco_corners_revealed_by_area_are_refused(tmp_path):
    content = make_content() | {
        "annotations": [{"image_id": 9, "bbox": [5, 5, 25, 15], "area": 200}]
    }
    with pytest.raises(pj.InputError, match=r"a\.json: .* holds two corners"):
        pj.read_coco(write_json(content, tmp_path), tmp_path)


def test_read_coco_non_finite_literals_are_replaced_outside_strings_only(tmp_path):
    names = ['NaN, "Infinity"].jpg', "b.jpg"]
    images = [
        {"id": 1, "file_name": names[0], "depth": [np.nan, np.inf, -np.inf, -1]},
        {"id": 2, "file_name": names[1], "width": np.nan},
    ]
    dataset = pj.read_coco(write_json({"images": images}, tmp_path), tmp_path)
    assert [annotation.path.name for annotation in dataset] == names


def test_read_coco_nan_inside_file_name_is_kept(tmp_path):
    path = write_json({"images": [{"id": 1, "file_name": "NaN, 1.jpg"}]}, tmp_path)
    assert pj.read_coco(path, tmp_path)[0].path.name == "NaN, 1.jpg"


def test_read_coco_bbox_of_two_points_is_refused(tmp_path):
    content = make_content() | {"annotations": [{"image_id": 9, "bbox": [[5, 5], [25, 15]]}]}
    with pytest.raises(pj.InputError, match="annotation 1: bbox must be four numbers"):
        pj.read_coco(write_json(content, tmp_path), tmp_path)
