import jax
import jax.numpy as jnp
import pytest

import proposal_jax as pj
from lib import latency, roofline
from proposal_jax.inference.preprocessing import pad_batch

INPUTS = jnp.ones((1, 3, 8, 8))
KERNEL = jnp.ones((5, 3, 2, 2))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.T.reshape(-1)[1:], 0),
        (lambda x: jnp.exp(x) + x, 2 * 24),
        (lambda x: x.max(axis=0), 24),
        (lambda x: x @ x.T, 2 * 4 * 4 * 6),
        (lambda _: jax.lax.conv(INPUTS, KERNEL, (1, 1), "VALID"), 2 * 5 * 7 * 7 * 12),
        (lambda x: jax.lax.scan(lambda carry, _: (carry * carry, None), x, length=10)[0], 10 * 24),
        (lambda x: jax.jit(jnp.negative)(x), 24),
    ],
)
def test_count_operations_simple_functions_matches_analytic_count(function, expected):
    assert roofline.count_operations(jax.make_jaxpr(function)(jnp.ones((4, 6)))) == expected


def test_stages_cascade_reports_maximum_of_compute_and_memory_bounds(
    shapes_model, photo, monkeypatch
):
    monkeypatch.setattr(roofline.timing, "measure_warm_seconds", lambda *_: 0.002)
    (image,), (size,) = pad_batch([photo], 500, 1)
    rows = roofline.profile_stages(
        pj.load(shapes_model), roofline.DevicePeak(1e9, 1e9), image, size
    )
    assert [row["stage"] for row in rows] == ["features", "candidates", "score", "select"]
    assert rows[0]["MB"] > 0.75
    assert rows[0]["M operations"] > rows[2]["M operations"] > 0
    for row in rows:
        assert row["ms"] == 2
        assert row["floor, ms"] == pytest.approx(max(row["MB"], row["M operations"]))


def test_agreement_differing_results_returns_fraction_of_common_boxes(
    shapes_model, shapes_dir, monkeypatch
):
    model = pj.load(shapes_model, 10)
    image_paths = [shapes_dir / "JPEGImages/000.jpg"]
    assert latency.compute_device_agreement(model, image_paths, jax.devices("cpu")[0]) == 1
    proposals = pj.propose(image_paths[0], model)
    monkeypatch.setattr(
        latency, "propose", lambda *_, results=[proposals[:4], proposals]: results.pop()
    )
    assert latency.compute_device_agreement(model, image_paths, jax.devices("cpu")[0]) == 0.4
