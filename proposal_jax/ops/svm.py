"""Linear SVMs with the squared hinge, solved by proximal Newton steps.

Every problem is `penalty(w) + C * sum(counts * max(0, 1 - rows @ w)**2)`. A plain SVM has a row for
each example, `y * x`; a ranking SVM has one for each pair, `x_positive - x_negative`. The loss is a
quadratic for as long as the same rows stay violated. So each step reads the rows once to form that
quadratic, and minimizes it on optax without reading them again.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from proposal_jax.ops.platform import PRECISION

Norm = Literal["l1", "l2"]
# The weights, the previous and the current objective, and the iteration count.
type _NewtonState = tuple[Array, Array, Array, Array]

_TOLERANCE = 1e-4  # solving ends at a step that lowers the objective by less than this fraction
_MAX_STEPS = 200
_INNER_STEPS = 400
_DAMPING = 1e-4  # the curvature of a row that is not violated, so that no step is unbounded
_LINE_SEARCH_STEPS = np.array([1, 1 / 2, 1 / 4, 1 / 8, 1 / 32, 1 / 128, 1 / 1024, 0], np.float32)


class DenseRows(NamedTuple):
    """A dense constraint matrix."""

    values: Float[Array | np.ndarray, "n d"]

    def compute_margins(self, weights: Array) -> Array:
        return jnp.matmul(self.values, weights, precision=PRECISION)

    def compute_gram(self, counts: Array, weight_count: int) -> Array:
        return jnp.matmul(self.values.T, counts[:, None] * self.values, precision=PRECISION)


class SparseRows(NamedTuple):
    """A constraint matrix with equally many entries per row. Duplicate columns are summed."""

    values: Float[Array | np.ndarray, "entries n"]
    columns: Int[Array | np.ndarray, "entries n"]

    def compute_margins(self, weights: Array) -> Array:
        return (weights[self.columns] * self.values).sum(axis=0)

    def compute_gram(self, counts: Array, weight_count: int) -> Array:
        products = self.values[:, None] * (self.values * counts[None])[None]
        flat_indices = self.columns[:, None] * weight_count + self.columns[None]
        return (
            jnp.zeros(weight_count * weight_count, jnp.float32)
            .at[flat_indices]
            .add(products)
            .reshape(weight_count, weight_count)
        )


class _FistaState(NamedTuple):
    solution: Array  # the last proximal point; optax's parameters are the look-ahead point
    momentum_age: Array  # steps since the momentum was last reset


def _apply_proximal_operator(weights: Array, norm: Norm, threshold: Array) -> Array:
    """Applies the penalty's proximal operator; for l1 this is what produces exact zeros."""
    if norm == "l1":
        return weights - jnp.clip(weights, -threshold, threshold)
    return weights / (1 + threshold)


def _make_fista(norm: Norm, is_penalized: Array, step_sizes: Array) -> optax.GradientTransformation:
    """Returns FISTA with a step size for each weight, and momentum restarts."""

    def update(gradient: Array, state: _FistaState, params: Array) -> tuple[Array, _FistaState]:
        point = _apply_proximal_operator(
            params - step_sizes * gradient, norm, jnp.where(is_penalized, step_sizes, 0)
        )
        delta = point - params
        solution_delta = point - state.solution
        momentum_age = jnp.where(
            jnp.sum(delta * solution_delta / step_sizes) < 0, 0, state.momentum_age + 1
        )
        updates = delta + momentum_age / (momentum_age + 3) * solution_delta
        return updates, _FistaState(point, momentum_age)

    return optax.GradientTransformation(lambda params: _FistaState(params, jnp.float32(0)), update)


def _solve_subproblem(
    start: Array, gradient: Array, hessian: Array, norm: Norm, is_penalized: Array
) -> Array:
    """Returns the minimizer of the penalty plus the quadratic model of the loss at `start`."""
    scales = jnp.sqrt(1 + jnp.diag(hessian))
    # Gershgorin's theorem: no step this short can overshoot.
    step_sizes = 1 / (1 + scales * (jnp.abs(hessian) / scales[None]).sum(axis=1))
    optimizer = _make_fista(norm, is_penalized, step_sizes)

    def run_fista_step(_: Array, carry: tuple[Array, _FistaState]) -> tuple[Array, _FistaState]:
        weights, state = carry
        local_gradient = gradient + jnp.matmul(hessian, weights - start, precision=PRECISION)
        updates, state = optimizer.update(local_gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    _, state = jax.lax.fori_loop(0, _INNER_STEPS, run_fista_step, (start, optimizer.init(start)))
    return state.solution


@functools.partial(jax.jit, static_argnames="norm")
def solve_svm(
    rows: DenseRows | SparseRows,
    counts: Float[Array, "n"],
    is_penalized: Bool[Array, "d"],
    norm: Norm,
    cost: float,
) -> Float[Array, "d"]:
    """Returns the weights that minimize the objective.

    Args:
        rows: one for each constraint.
        counts: how many times each row counts; zero for padding.
        is_penalized: which weights are regularized.
        norm: `"l1"` for `|w|_1`, `"l2"` for `|w|^2 / 2`.
        cost: C. The loss is a sum, so C's effect grows with the number of constraints.
    """
    zeros = jnp.zeros(len(is_penalized), jnp.float32)
    transpose = jax.linear_transpose(rows.compute_margins, zeros)

    def compute_objective(weights: Array, slack: Array) -> Array:
        penalty = jnp.where(is_penalized, jnp.abs(weights) if norm == "l1" else weights**2 / 2, 0)
        loss = jnp.dot(counts, jnp.maximum(slack, 0) ** 2, precision=PRECISION)
        return penalty.sum() + cost * loss

    def run_newton_step(carry: _NewtonState) -> _NewtonState:
        weights, _, value, iteration = carry
        slack = 1 - rows.compute_margins(weights)
        (gradient,) = transpose(-2 * cost * counts * jnp.maximum(slack, 0))
        hessian = (
            2 * cost * rows.compute_gram(counts * jnp.where(slack > 0, 1, _DAMPING), len(zeros))
        )
        delta = _solve_subproblem(weights, gradient, hessian, norm, is_penalized) - weights
        margin_delta = rows.compute_margins(delta)
        values = jax.lax.map(
            lambda step_size: compute_objective(
                weights + step_size * delta, slack - step_size * margin_delta
            ),
            _LINE_SEARCH_STEPS,
        )
        return (
            weights + jnp.asarray(_LINE_SEARCH_STEPS)[values.argmin()] * delta,
            value,
            values.min(),
            iteration + 1,
        )

    def is_improving(carry: _NewtonState) -> Array:
        _, previous_value, current_value, iteration = carry
        decrease = previous_value - current_value
        return (decrease > _TOLERANCE * current_value) & (iteration < _MAX_STEPS)

    start = (
        zeros,
        jnp.float32(jnp.inf),
        compute_objective(zeros, jnp.ones_like(counts)),
        jnp.int32(0),
    )
    return jax.lax.while_loop(is_improving, run_newton_step, start)[0]
