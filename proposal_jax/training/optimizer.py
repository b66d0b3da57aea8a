"""The optimizer of the heads on a frozen backbone: Muon, with a linear schedule."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from proposal_jax.core.params import Params

_WEIGHT_DECAY = 0.1

LayerPaths = Collection[tuple[str, str]]  # (module, layer)


def get_muon_dimensions(predictor_paths: LayerPaths, params: Params) -> Params:
    """Returns the matrix axes of hidden kernels for Muon, and None where Adam applies."""

    def get_dimensions(path: Sequence[jax.tree_util.DictKey], array: jax.Array) -> object:
        module_name, layer_name, _ = (entry.key for entry in path)
        if array.ndim == 1 or (module_name, layer_name) in predictor_paths:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

    return jax.tree.map_with_path(get_dimensions, params)


def build_optimizer(
    peak_learning_rate: float, step_count: int, predictor_paths: LayerPaths
) -> optax.GradientTransformation:
    """Returns Muon for the hidden kernels, and Adam for biases and `predictor_paths`."""

    def get_learning_rate(step: Any) -> jax.Array:
        """A linear warm-up, then a linear decay to zero."""
        fraction = (step + 0.5) / step_count
        return peak_learning_rate * jnp.minimum(30 * fraction, 1 - fraction)

    muon = optax.contrib.muon(
        get_learning_rate,
        beta=0.9,
        weight_decay=_WEIGHT_DECAY,
        adam_b2=0.99,
        muon_weight_dimension_numbers=functools.partial(get_muon_dimensions, predictor_paths),
        consistent_rms=0.2,
    )
    return optax.chain(optax.clip_by_global_norm(1), muon)
