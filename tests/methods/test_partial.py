"""Models with equal settings must share compiled programs."""

import jax
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.registry import build_model, get_weights_directories


def count_traces(models):
    traces = []

    @jax.jit
    def record_trace(model):
        traces.append(model.settings)

    for model in models:
        record_trace(model)
    return len(traces)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("sas", {}), ("sas", {"felzenszwalb": True}), ("contour_symmetry", {})],
    ids=str,
)
def test_load_equal_settings_traces_once(method, settings):
    models = [pj.load(method, settings=settings) for _ in range(2)]
    assert models[0].features is not models[1].features
    assert count_traces(models) == 1


def test_build_model_equal_cascade_settings_traces_once():
    """`load` caches a trained model, so this calls `build_model` for distinct instances."""
    arrays = restore_checkpoint(get_weights_directories()["cascade"]).arrays
    models = [build_model(pj.CascadeSettings(), arrays) for _ in range(2)]
    assert models[0].features is not models[1].features
    assert count_traces(models) == 1


def test_replace_stage_with_other_settings_traces_again():
    model = pj.load("sas")
    other_features = pj.load("sas", settings={"adaptive": False}).features
    assert count_traces([model, model.replace(features=other_features)]) == 2
