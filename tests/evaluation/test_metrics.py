import json
import math
from pathlib import Path

import numpy as np
import pytest

import proposal_jax as pj
from lib import tables
from proposal_jax.data.annotations import Annotation
from proposal_jax.evaluation import plots
from proposal_jax.utils.markdown import format_markdown_table

BOX = [0, 0, 100, 100]
DISJOINT_BOX = [500, 500, 510, 510]


def make_annotation(*objects):
    boxes, classes, difficult = zip(*objects, strict=True)
    return Annotation(
        "x", Path("x"), np.array(boxes, np.float32), np.array(classes), np.array(difficult)
    )


def make_boxes(*rows):
    return np.array(rows, np.float32).reshape(-1, 4)


@pytest.fixture
def results():
    """Two cats (IoU 1 at rank 1, IoU 0.72 at rank 10), a missed dog and a difficult one."""
    dataset = [
        make_annotation((BOX, "cat", False)),
        make_annotation((BOX, "cat", False)),
        make_annotation((BOX, "dog", False), (DISJOINT_BOX, "dog", True)),
    ]
    proposals = [make_boxes(BOX), make_boxes(*[DISJOINT_BOX] * 9, [0, 0, 72, 100]), make_boxes()]
    return pj.evaluate(dataset, proposals, ["best_overlap", "dollar", "hosang"])


def test_evaluation_per_image_weights_images_equally(results):
    """Under `hosang` the last image has two objects, and both are missed."""
    result = results["hosang"]
    assert result.recall(10, 0.7) == pytest.approx(2 / 4)
    assert result.recall(10, 0.7, per_image=True) == pytest.approx(2 / 3)
    assert result.recall(10, 0.73, per_image=True) == pytest.approx(1 / 3)
    assert result.average_recall(1, per_image=True) == pytest.approx(1 / 3)
    assert result.summarize()["recall_per_image"][0][0] == pytest.approx(1 / 3)
    assert result.per_class()["cat"].recall(1, per_image=True) == pytest.approx(1 / 2)


def test_evaluation_small_example_equals_closed_form(results):
    result = results["best_overlap"]
    assert [result.recall(count, 0.7) for count in (5, 10)] == [1 / 3, 2 / 3]
    assert result.average_recall(10) == pytest.approx((1 + 0.5) / 3)
    assert result.average_best_overlap(10) == pytest.approx(1.72 / 3)
    assert result.mean_average_best_overlap(10) == pytest.approx(0.86 / 2)
    area = math.log(5) / 3 + math.log(2) / 2 + math.log(500) * 2 / 3
    assert result.area_under_curve(0.7) == pytest.approx(area / math.log(5000))
    counts = [result.count_for_recall(recall, 0.7) for recall in (0.25, 0.5, 0.75)]
    assert counts == [1, pytest.approx(math.sqrt(50)), None]


def test_evaluate_protocols_differ_as_documented(results):
    assert [len(result.classes) for result in results.values()] == [3, 3, 4]
    assert results["dollar"].compute_overlaps(5000)[1] == pytest.approx(71 / 99)
    assert results["hosang"].average_recall(10) == pytest.approx(2 * (0.5 + 0.22) / 4)


def test_recall_iou_equal_to_threshold_is_matched():
    result = pj.evaluate([make_annotation((BOX, "cat", False))], [make_boxes([0, 0, 70, 100])])[
        "best_overlap"
    ]
    assert result.recall(1, 0.7) == 1


def test_evaluation_summary_table_and_plot_agree(results):
    result = results["best_overlap"]
    summary = json.loads(json.dumps(result.summarize(), allow_nan=False))
    assert summary["per_class"]["cat"]["recall"][3][4] == 1
    assert "| dog   | 1       | 0.000" in format_markdown_table(
        tables.tabulate_by_class(result, 10)
    )
    figure = plots.plot_recall_against_count(result, r"my $\data$")
    figure.draw_without_rendering()
    assert list(figure.axes[0].lines[0].get_ydata()) == [row[0] for row in summary["recall"]]


def test_evaluate_only_difficult_objects_is_refused():
    with pytest.raises(pj.InputError, match="no objects"):
        pj.evaluate([make_annotation((BOX, "cat", True))], [make_boxes()])


def test_recall_any_count_and_iou_is_exact():
    proposals = pj.Proposals(make_boxes(*[DISJOINT_BOX] * 299, [0, 0, 63, 100]), np.zeros(300))
    result = pj.evaluate([make_annotation((BOX, "cat", False))], [proposals])["best_overlap"]
    assert [result.recall(count) for count in (299, 300, 10**12)] == [0, 1, 1]
    assert [result.recall(300, iou) for iou in (0.62, 0.64)] == [1, 0]
    assert result.average_recall(300) == pytest.approx(0.3)
    np.testing.assert_array_equal(np.asarray(proposals), proposals.boxes)


@pytest.mark.parametrize(("count", "message"), [(0, "has 0"), (2, "has more")])
def test_evaluate_wrong_number_of_results_is_refused(count, message):
    with pytest.raises(pj.InputError, match=f"dataset has 1 images, but proposals {message}"):
        pj.evaluate([make_annotation((BOX, "cat", False))], [make_boxes(BOX)] * count)


@pytest.mark.parametrize("difficult", [np.array([0, 1]), np.array([0.0, 1.0]), [False, True]])
def test_evaluate_non_boolean_difficult_flags_select_same_objects(difficult):
    boxes = make_boxes(BOX, DISJOINT_BOX)
    annotation = Annotation("x", None, boxes, np.array(["cat", "dog"]), difficult)
    result = pj.evaluate([annotation], [make_boxes(BOX)])["best_overlap"]
    assert result.classes.tolist() == ["cat"]
    assert result.recall(1) == 1
