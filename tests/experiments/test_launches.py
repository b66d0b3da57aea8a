"""benchmark_launches.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import proposal_jax as pj
from lib import hlo_launches, launch_benchmark, loop_counters
from proposal_jax.ops.platform import is_cpu, run_while_loop

HLO = """HloModule example

%fused (p: f32[]) -> f32[] {
  ROOT %a = f32[] negate(%p)
}

%condition (p: (s32[], f32[])) -> pred[] {
  ROOT %a = pred[] fusion(%p), kind=kLoop, calls=%fused
}

%inner (p: (s32[], f32[])) -> (s32[], f32[]) {
  %a = f32[] get-tuple-element(%p), index=1
  %b = (f32[], s8[4]{0}) custom-call(%a), custom_call_target="gemm"
  ROOT %c = f32[] copy(%b)
}

%outer (p: (s32[], f32[])) -> (s32[], f32[]) {
  %a = f32[] fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = (s32[], f32[]) while(%a), condition=%condition, body=%inner, SCOPE
}

ENTRY %main (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %a = f32[] conditional(%p), branch_computations={%condition, %inner}
  ROOT %b = f32[] while(%a), condition=%condition, body=%outer, {"known_trip_count":{"n":"10"}}
}
"""


def test_count_launches_nested_loops_match_manual_count():
    hlo = HLO.replace("SCOPE", 'metadata={op_name="jit(f)/vmap(nms)/counted_loop_3/while"}')
    counts = hlo_launches.count_launches(hlo, {3: 25})
    assert counts.by_loop == {None: 2 + 10, "nms": 2 * 25 + (25 + 10)}
    assert counts.iterations == {"nms": 25}


def test_count_launches_unmeasured_loop_raises():
    with pytest.raises(pj.InputError, match="%inner is data-dependent"):
        hlo_launches.count_launches(HLO, {})


def count_down(name, start, step=lambda value: jnp.maximum(value - 1, 0)):
    return run_while_loop(name, lambda value: value > 0, step, start)


def test_count_iterations_vectorized_loops_run_until_slowest_row_ends():
    def run_loops(start, inner_start):
        return count_down(
            "outer", start, lambda value: value - 1 + count_down("inner", inner_start)
        )

    counts = loop_counters.count_iterations(jax.vmap(run_loops), *np.int32([[2, 5], [3, 1]]))
    assert sorted(counts.values()) == [5, 5 * 3]


def test_measure_launches_iterations_follow_images():
    @jax.jit
    def extract_features(params, image, size):
        assert not is_cpu()
        return count_down("pixel_value", image[0, 0, 0].astype(jnp.int32))

    model = pj.Model(
        None,
        extract_features,
        lambda features: (jnp.ones((1, 4)), jnp.ones(1, bool)),
        lambda features, boxes: features[None],
    )
    images = [np.full((9, 9), value, np.uint8) for value in (3, 7, 90)]
    report = launch_benchmark.measure_launches(model, images, 2, jax.devices()[0])
    (loop,) = report.loops
    assert (loop["loop"], loop["iterations"]) == ("pixel_value", 7)
    assert 7 <= loop["launches"] < report.summary["launches"]
