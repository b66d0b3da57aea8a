"""A head's training step: one sharded batch on an accelerator, or one image per CPU core."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from proposal_jax.core.params import Params
from proposal_jax.inference.platform import get_batching_policy
from proposal_jax.training.loop import TrainState
from proposal_jax.training.sampler import ExampleCache
from proposal_jax.utils import parallel

_REUSE_INTERVAL_STEPS = 8  # between two uses of a cached example


@jax.jit
def _concatenate_examples[Examples](examples: Sequence[Examples]) -> Examples:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *examples)


def make_train_step[Examples](
    compute_loss_and_gradients: Callable[[Params, Examples, Any], tuple[jax.Array, Params]],
    make_example: Callable[[int], Examples],
    optimizer: optax.GradientTransformation,
    batch_size: int,
    reuse_count: int,
) -> tuple[Callable[[TrainState, int], tuple[TrainState, jax.Array]], NamedSharding]:
    """Returns the `train_step` of `run_training_loop`, and the sharding of its state.

    Args:
        compute_loss_and_gradients: takes the parameters, a batch and its examples' indices, and
            sums over the batch.
        make_example: returns the example with an index, as a batch of one.
        reuse_count: the number of steps that use each result of `make_example`.
    """
    examples = ExampleCache(make_example, _REUSE_INTERVAL_STEPS * batch_size, reuse_count)
    microbatch_size = batch_size if get_batching_policy().vectorizes_training else 1
    sharding = parallel.make_batch_sharding(microbatch_size)

    def compute_gradients(params: Params, indices: Sequence[int]) -> tuple[jax.Array, Params]:
        if len(indices) == 1:
            batch = examples[indices[0]]
        else:
            parts = list(parallel.map_in_parallel(examples.__getitem__, indices))
            batch = jax.device_put(_concatenate_examples(parts), sharding)
        key_indices = np.array(indices).astype(np.uint32)
        return jax.block_until_ready(compute_loss_and_gradients(params, batch, key_indices))

    @jax.jit
    def apply_gradients(
        state: TrainState, results: list[tuple[jax.Array, Params]]
    ) -> tuple[TrainState, jax.Array]:
        loss, gradients = jax.tree.map(lambda *values: sum(values) / batch_size, *results)
        updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
        return TrainState(optax.apply_updates(state.params, updates), opt_state), loss

    def train_step(state: TrainState, step: int) -> tuple[TrainState, jax.Array]:
        indices = range(step * batch_size, (step + 1) * batch_size)
        map_microbatches: Any = map if microbatch_size == batch_size else parallel.map_in_parallel
        microbatches = itertools.batched(indices, microbatch_size)
        results = map_microbatches(functools.partial(compute_gradients, state.params), microbatches)
        return apply_gradients(state, list(results))

    return train_step, parallel.make_replicated_sharding(sharding)
