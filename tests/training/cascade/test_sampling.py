import numpy as np
import pytest
import references

from proposal_jax.methods.cascade.layout import Layout
from proposal_jax.ops.boxes import box_iou
from proposal_jax.registry import METHODS
from proposal_jax.training.cascade.sampling import (
    Reservoir,
    assign_labels,
    sample_negatives,
    sample_positives,
)

SIZE = np.array([333, 500], np.int32)


@pytest.mark.parametrize("method", ["cascade", "cascade_paper"])
def test_window_sampling_random_objects_respects_iou_threshold(method):
    layout = Layout(METHODS[method].settings)
    rng = np.random.default_rng(0)
    objects = references.make_random_boxes(rng, 5, side=333)
    positives = layout.compute_boxes(SIZE, *sample_positives(layout, SIZE, objects))
    iou = box_iou(positives, objects)
    assert iou.max(axis=1).min() >= 0.5
    assert iou.max(axis=0).min() >= 0.5
    negatives = layout.compute_boxes(SIZE, *sample_negatives(layout, SIZE, objects, 200, rng))
    assert len(negatives) >= 200
    assert box_iou(negatives, objects).max() < 0.5
    assert len(sample_positives(layout, SIZE, objects[:0]).size_index) == 0


def test_assign_labels_balanced_objects_gives_equal_positive_counts():
    objects = np.array([[0, 0, 10, 10], [50, 50, 90, 90]], np.float32)
    boxes = objects[[0] + [1] * 99]
    positives, _ = assign_labels(
        boxes, objects, objects, 100, METHODS["cascade"].settings, np.random.default_rng(0)
    )
    assert (positives == 0).sum() == (positives > 0).sum() > 0


def test_reservoir_long_stream_samples_each_group_uniformly():
    reservoir = Reservoir(3, 400, 1, np.int32)
    rng = np.random.default_rng(0)
    for image_index in range(1000):
        groups = np.array([0, 0, 1, 0] if image_index < 5 else [0, 0, 0])
        reservoir.add_rows(groups, (groups * 10_000 + image_index)[:, None], image_index, rng)
    rows, image_indices = reservoir.get_rows(0)
    assert len(rows) == 400
    assert abs(image_indices.mean() - 500) < 50
    np.testing.assert_array_equal(rows[:, 0], image_indices)
    assert reservoir.get_rows(1)[0][:, 0].tolist() == list(range(10_000, 10_005))
    assert not len(reservoir.get_rows(2)[0])
