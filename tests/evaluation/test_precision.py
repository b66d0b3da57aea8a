import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import proposal_jax as pj


def make_case(seed, directory):
    """Returns a COCO file with crowds, and jittered, duplicate and random proposals."""
    rng = np.random.default_rng(seed)
    annotations = []
    proposals = []
    for image_id in range(12):
        boxes = rng.uniform([10, 10, 20, 20], [150, 150, 90, 90], (image_id % 6, 4))
        annotations += [
            {"image_id": image_id, "bbox": box, "iscrowd": int(rng.random() < 0.2), "area": 1}
            for box in boxes.tolist()
        ]
        boxes = np.vstack([np.repeat(boxes, 4, axis=0), rng.uniform(20, 120, (9, 4))])
        boxes += rng.uniform(-8, 8, boxes.shape)
        boxes[:, 2:] += boxes[:, :2]
        proposals.append(pj.Proposals(boxes, rng.integers(0, 50, len(boxes)) / 50))
    content = {
        "info": {},
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(12)],
        "annotations": [
            entry | {"id": n, "category_id": 1} for n, entry in enumerate(annotations, 1)
        ],
        "categories": [{"id": 1}],
    }
    (directory / "a.json").write_text(json.dumps(content))
    return directory / "a.json", proposals


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_with_crowds_and_ties_equals_pycocotools(seed, tmp_path):
    path, proposals = make_case(seed, tmp_path)
    results = [
        {"image_id": index, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
        for index, entry in enumerate(proposals)
        for (x0, y0, x1, y1), score in zip(entry.boxes.tolist(), entry.scores, strict=True)
    ]
    truth = COCO(path)
    run = COCOeval(truth, truth.loadRes(results), "bbox")
    run.params.useCats = 0
    run.evaluate()
    run.accumulate()
    actual = pj.evaluate_precision(pj.read_coco(path, tmp_path), proposals, "coco")
    for column, count in enumerate(run.params.maxDets):
        expected = run.eval["precision"][:, :, 0, 0, column]
        assert actual.average_precision(count) == pytest.approx(expected.mean())
        assert actual.average_precision(count, 0.75) == pytest.approx(expected[5].mean())


def test_tabulate_by_score_equals_evaluating_the_filtered_proposals(tmp_path):
    path, proposals = make_case(0, tmp_path)
    dataset = pj.read_coco(path, tmp_path)
    result = pj.evaluate_precision(dataset, proposals, "coco")
    rows = result.tabulate_by_score(np.unique(result.scores))
    assert result.find_best_score() == max(rows, key=lambda row: row["F1"])["min_score"]
    for row in rows[::9]:
        kept = [entry.filter(min_score=row["min_score"]) for entry in proposals]
        expected = pj.evaluate_precision(dataset, kept, "coco")
        assert row["P0.5"] == expected.precision(1000)
        assert row["AP0.5"] == expected.average_precision(1000, 0.5)
        assert row["boxes per image"] == np.mean(list(map(len, kept)))


def test_precision_duplicate_is_false_and_difficult_object_is_ignored():
    objects = np.float32([[0, 0, 10, 10], [20, 20, 30, 30]])
    dataset = [pj.Annotation("a", None, objects, ["x", "x"], [False, True])]
    proposals = pj.Proposals(objects[[0, 1, 0]], np.float32([3, 2, 1]))
    result = pj.evaluate_precision(dataset, [proposals])
    assert [result.precision(count) for count in (1, 2, 3)] == [1, 1, 0.5]
    assert pj.evaluate_precision(dataset, [proposals[:0]]).find_best_score() is None
