"""Measures how often the data-dependent loops of an accelerator's program iterate, on a CPU."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

from lib.hlo_launches import LOOP_SCOPE
from proposal_jax.ops.platform import assume_accelerator

_trace_identity = jax.make_user_context(default_value=None)  # in the key of JAX's trace caches


@contextlib.contextmanager
def number_loops(on_iteration: Callable[[int], None] | None = None) -> Iterator[None]:
    """Traces for an accelerator, with each `lax.while_loop` in a scope that has its index.

    A loop calls `on_iteration(index)` once per iteration. Under `vmap` that is once for the whole
    batch, which iterates until its slowest image is done.
    """
    while_loop = jax.lax.while_loop
    indices = itertools.count()

    def run_numbered_loop(
        condition: Callable[..., Any], body: Callable[..., Any], state: Any
    ) -> Any:
        index = next(indices)

        def run_body(state: Any) -> Any:
            if on_iteration:
                jax.debug.callback(lambda: on_iteration(index))
            return body(state)

        with jax.named_scope(f"{LOOP_SCOPE}{index}"):
            return while_loop(condition, run_body, state)

    patch = mock.patch.object(jax.lax, "while_loop", run_numbered_loop)
    with patch, assume_accelerator(), _trace_identity(object()):
        yield


def count_iterations(function: Callable[..., Any], *arguments: Any) -> collections.Counter[int]:
    """Runs `function`, and returns the total iterations of each loop of `number_loops`."""
    iterations: list[int] = []
    with number_loops(iterations.append):
        jax.block_until_ready(jax.jit(function)(*arguments))
    jax.effects_barrier()
    return collections.Counter(iterations)
