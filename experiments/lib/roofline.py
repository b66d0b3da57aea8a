"""Each stage's latency, with its roofline bound from operation and byte counts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr
from jaxtyping import Array

from lib import timing
from proposal_jax.core.model import Model
from proposal_jax.methods.contour_symmetry.model import ContourSymmetryFeatures, get_scoring
from proposal_jax.methods.sas.settings import SearchSettings
from proposal_jax.ops.nms import PaddedProposals
from proposal_jax.ops.platform import PRECISION
from proposal_jax.utils.markdown import Row

_DATA_MOVEMENT_PRIMITIVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "dynamic_slice", "iota", "pad"),
    *("dynamic_update_slice", "optimization_barrier", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "tile", "transpose", "unstack"),
}


class DevicePeak(NamedTuple):
    """The device's peak throughput, per second."""

    operations: float
    bytes: float


def measure_peak() -> DevicePeak:
    """Times a large float32 matrix product, and an in-place update of a large array."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    square = jnp.ones((side, side))
    large = jnp.ones((16 * side, side))
    product = jax.jit(functools.partial(jnp.matmul, precision=PRECISION))
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def update_in_place() -> jax.Array:
        nonlocal large
        large = negate(large)
        return large

    operations = 2 * side**3 / timing.measure_warm_seconds(product, square, square)
    return DevicePeak(operations, 2 * large.nbytes / timing.measure_warm_seconds(update_in_place))


def count_operations(jaxpr: Jaxpr | ClosedJaxpr) -> int:
    """Counts 2 per multiply-add, and 1 per other element computed, gathered or scattered.

    A `while` body counts once, and a `cond` counts as its cheapest branch.
    """
    return sum(map(_count_equation_operations, jaxpr.eqns))


def _count_equation_operations(equation: Any) -> int:
    name = equation.primitive.name
    params = equation.params
    if name == "cond":
        return min(map(count_operations, params["branches"]))
    if subjaxprs := [value for value in params.values() if hasattr(value, "eqns")]:
        return params.get("length", 1) * sum(map(count_operations, subjaxprs))
    if name in _DATA_MOVEMENT_PRIMITIVES:
        return 0
    inputs = [variable.aval for variable in equation.invars]
    output_size = equation.outvars[0].aval.size
    if name == "dot_general":
        contracted_axes = params["dimension_numbers"][0][0]
        return 2 * output_size * math.prod(inputs[0].shape[axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        channels = inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * output_size * inputs[1].size // channels
    if name.startswith("scatter"):
        return inputs[2].size
    return inputs[0].size if name.startswith(("reduce", "arg", "top_k")) else output_size


def profile_stages(model: Model, peak: DevicePeak, image: Array, size: Array) -> list[Row]:
    """Profiles each stage as a separate program. Its bytes are those of its inputs and outputs."""
    rows: list[Row] = []

    def profile_stage[Result](
        name: str, function: Callable[..., Result], *inputs: object
    ) -> Result:
        traced = jax.jit(function).trace(*inputs)
        compiled = traced.lower().compile()
        operation_count = count_operations(traced.jaxpr)
        memory: Any = compiled.memory_analysis()
        byte_count = memory.argument_size_in_bytes + memory.output_size_in_bytes
        min_seconds = max(operation_count / peak.operations, byte_count / peak.bytes)
        rows.append(
            {
                "stage": name,
                "M operations": operation_count / 1e6,
                "MB": byte_count / 1e6,
                "floor, ms": 1000 * min_seconds,
                "ms": 1000 * timing.measure_warm_seconds(compiled, *inputs),
            }
        )
        return compiled(*inputs)

    if scoring := get_scoring(model):
        maps = profile_stage("network", scoring.predict_maps, model.params, image, size)
        contour, tables = profile_stage("edge groups", scoring.build_score_tables, maps, size)
        regions = profile_stage("search", scoring.find_regions, image, size, contour)
        features = ContourSymmetryFeatures(image, size, maps[0], maps[1], regions, tables)
    else:
        features = profile_stage("features", model.features, model.params, image, size)
    boxes, valid = profile_stage("candidates", model.candidates, features)

    def score_candidates(features: object, boxes: Array) -> Array:
        # `sas` skips IoU matching only if it receives the very array in its features.
        is_sas = type(model.settings) is SearchSettings
        return model.compute_scores(features, model.candidates(features)[0] if is_sas else boxes)

    scores = profile_stage("score", score_candidates, features, boxes)
    profile_stage(
        "select",
        lambda candidates: model.select(candidates, model.max_proposals),
        PaddedProposals(boxes, scores, valid),
    )
    return rows
