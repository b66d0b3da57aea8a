"""Detects a process that was forked after JAX started, in which any computation would hang."""

import os
import sys

_is_unsafe_fork = False


def _record_fork() -> None:
    global _is_unsafe_fork
    # JAX has no public query that does not itself start the backends. The lock that its private
    # one takes may be held by a thread that the child does not have.
    _is_unsafe_fork = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def validate_process() -> None:
    """Raises `RuntimeError` if JAX's threads stayed behind in a parent process."""
    if _is_unsafe_fork:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX started; create workers with "
            'multiprocessing.get_context("spawn"), or DataLoader(multiprocessing_context="spawn")'
        )
