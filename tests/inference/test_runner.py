import jax.numpy as jnp
import numpy as np
import pytest
from references import make_random_boxes

import proposal_jax as pj
from proposal_jax.ops.nms import SoftNms, select_top_k

BOXES = make_random_boxes(np.random.default_rng(0), 60, 100)
SCORES = np.random.default_rng(0).choice(np.float32([-np.inf, -2, -0.5, -0.0, 0, 1e-3, 3]), 60)
IMAGES = [np.full((100, 100, 3), value, np.uint8) for value in (0, 20, 60, 45, 3)]


def make_model(select, traced_shapes):
    """Returns a model with tied scores, whose valid count is the value of an image's pixels."""

    def extract_features(params, image, size):
        traced_shapes.append(image.shape)
        return image[0, 0, 0].astype(jnp.int32)

    return pj.Model(
        None,
        extract_features,
        lambda valid_count: (jnp.asarray(BOXES), jnp.arange(60) < valid_count),
        lambda *_: jnp.asarray(SCORES),
        select,
    )


@pytest.mark.parametrize("select", [select_top_k, SoftNms(0.5, 1)])
def test_propose_many_other_max_proposals_equals_apply_without_tracing(select):
    traced_shapes = []
    model = make_model(select, traced_shapes)
    results = {n: list(pj.propose_many(IMAGES, model, n, batch_size=5)) for n in (1, 12, 100)}
    assert len(traced_shapes) == 1
    expected = model.replace(max_proposals=100).apply(None, np.stack(IMAGES), np.full((5, 2), 100))
    for count, batch in results.items():
        for actual, boxes, scores, valid in zip(batch, *map(np.asarray, expected), strict=True):
            np.testing.assert_array_equal(actual.boxes, boxes[valid][:count])
            np.testing.assert_array_equal(actual.scores, scores[valid][:count])


def test_propose_own_select_keeps_its_count_and_order():
    model = make_model(lambda rows, count: type(rows)(*(array[:count] for array in rows)), [])
    for count in (5, 9):
        np.testing.assert_array_equal(pj.propose(IMAGES[1], model, count).boxes, BOXES[:count])


def test_propose_size_buckets_pad_to_smallest_shape():
    traced_shapes = []
    model = make_model(select_top_k, traced_shapes).replace(uses_size_buckets=True)
    for shape in [(96, 128), (100, 30), (750, 1000), (333, 500)]:
        pj.propose(np.zeros(shape, np.uint8), model)
    assert traced_shapes == [(128, 128, 3), (384, 500, 3)]
