"""Models made of two methods' stages, and scorers with parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import proposal_jax as pj
from proposal_jax.inference.preprocessing import pad_batch
from proposal_jax.ops.boxes import box_area
from proposal_jax.registry import METHODS

NAMES = [name for name in METHODS if "vgg16" not in name]


@pytest.mark.parametrize(
    "scorer", ["cascade_paper", pytest.param("contour_symmetry", marks=pytest.mark.slow)]
)
def test_combine_models_first_box_is_best_candidate_under_scorer(photo, scorer):
    candidates = pj.propose(photo, "cascade", 5000)
    expected = pj.rank(photo, candidates, scorer)
    actual = pj.propose(photo, pj.combine_models(candidates="cascade", scorer=scorer))
    assert actual.scores[0] == pytest.approx(expected.scores[0], abs=1e-4)
    assert set(map(tuple, actual.boxes)) <= set(map(tuple, candidates.boxes))
    assert not np.array_equal(actual.boxes[:10], candidates.boxes[:10])


@pytest.mark.slow
@pytest.mark.parametrize("candidates", NAMES)
def test_combine_models_every_pair_traces(candidates):
    for scorer in NAMES:
        model = pj.combine_models(candidates=candidates, scorer=scorer)
        result = jax.eval_shape(model.apply, model.params, *pad_batch([], 64, 1))
        assert result.boxes.shape == (1, 1000, 4)


def test_combine_models_equal_arguments_give_equal_static_fields():
    first, second = (pj.combine_models(candidates="sas", scorer="refined") for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first.accepts_superpixels
    assert first.box_regressor is not None
    assert pj.load("sas").trained_on in first.trained_on
    assert pj.load("refined").trained_on in first.trained_on


def test_combine_models_different_felzenszwalb_searches_are_refused():
    fast = pj.load("sas", settings={"felzenszwalb": True})
    quality = pj.load("sas", settings={"felzenszwalb": True, "search": "quality"})
    assert pj.combine_models(candidates=fast, scorer=fast).segmenter is not None
    with pytest.raises(pj.InputError, match="same search and spaces"):
        pj.combine_models(candidates=fast, scorer=quality)


def test_replace_scorer_gradient_descent_trains_its_params(photo):
    def score_by_area(params, features, boxes):
        image_area = features.size.prod().astype(jnp.float32)
        return params["weight"] * box_area(boxes) / image_area

    model = pj.load("cascade", 10).replace_scorer(score_by_area, {"weight": jnp.float32(0.5)})
    batch = jax.device_put(pad_batch([photo], 500, 1))

    @jax.jit
    @jax.grad
    def compute_gradients(params):
        best_score = model.apply(model.params | {"scorer": params}, *batch).scores[0, 0]
        return optax.l2_loss(best_score, jnp.float32(3))

    params = model.params["scorer"]
    for _ in range(20):
        params = {"weight": params["weight"] - 0.5 * compute_gradients(params)["weight"]}
    assert params["weight"] == pytest.approx(3, abs=1e-3)
    proposals = pj.propose(photo, model.replace(params=model.params | {"scorer": params}))
    assert proposals.boxes[0].tolist() == [0, 0, 451, 300]
    assert proposals.scores[0] == pytest.approx(3, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["contour_symmetry", "refined"])
def test_replace_scorer_gradient_passes_through_soft_nms(photo, method):
    base = pj.load(method, 10)
    model = base.replace_scorer(lambda bias, *inputs: base.scorer(*inputs) + bias, jnp.float32(0))
    batch = jax.device_put(pad_batch([photo[:128, :128]], 128, 1))

    def sum_scores(bias):
        return model.apply(model.params | {"scorer": bias}, *batch).scores.sum()

    assert jax.jit(jax.grad(sum_scores))(model.params["scorer"]) == 10
