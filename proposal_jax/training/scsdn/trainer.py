"""Trains the two branches in alternating phases."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from proposal_jax.checkpoints.scsdn import SCSDN_FAMILY
from proposal_jax.core.params import Params
from proposal_jax.data.bsds import BoundaryExample
from proposal_jax.networks.backbones.base import Backbone
from proposal_jax.networks.scsdn.architectures import BACKBONE_KEY, build_architecture
from proposal_jax.networks.scsdn.loss import compute_balanced_loss
from proposal_jax.networks.scsdn.settings import BRANCHES, ScsdnSettings
from proposal_jax.training.loop import RunConfig, TrainState, run_training_loop
from proposal_jax.training.sampler import ExampleCache, get_shuffled_item
from proposal_jax.training.scsdn.augmentation import Crops, sample_crops
from proposal_jax.utils.files import compute_checksum
from proposal_jax.utils.parallel import make_batch_sharding, make_replicated_sharding
from proposal_jax.utils.progress import Progress

_WARMUP_FRACTION = 0.05


def _build_optimizer(
    settings: ScsdnSettings, learning_rate: float, step_count: int
) -> optax.GradientTransformation:
    if settings.optimiser == "sgd":
        weight_decay = optax.add_decayed_weights(settings.weight_decay)
        return optax.chain(weight_decay, optax.sgd(learning_rate, 0.9))
    warmup_steps = int(_WARMUP_FRACTION * step_count)
    schedule = optax.warmup_cosine_decay_schedule(
        0, learning_rate, warmup_steps, max(step_count, 1)
    )
    return optax.adamw(schedule, b2=0.99, weight_decay=settings.weight_decay)


def _extract_features(backbone: Backbone, params: Params, images: Any, sizes: Any) -> Any:
    return jax.vmap(backbone.apply, (None, 0, 0))({"params": params}, images, sizes)


@jax.jit(static_argnums=0)
def _extract_frozen_features(
    backbone: Backbone, params: Params, images: jax.Array, sizes: jax.Array
) -> list[jax.Array]:
    """Returns the feature maps in half precision, which halves the cache's memory."""
    feature_maps = _extract_features(backbone, params, images, sizes)
    return [features.astype(jnp.float16) for features in feature_maps]


class _BranchTrainer:
    """One branch's optimizer, batches and training step."""

    def __init__(
        self,
        branch_name: str,
        examples: Sequence[BoundaryExample],
        settings: ScsdnSettings,
        backbone_params: Params,
        key: jax.Array,
    ) -> None:
        self.branch_name = branch_name
        self.examples = examples
        self.settings = settings
        self.backbone_params = backbone_params
        self.seed = jax.random.key_data(key).tolist()
        self.architecture = build_architecture(settings.trunk)
        self.sharding = make_batch_sharding(settings.batch_size)
        step_count = sum(settings.turns[BRANCHES.index(branch_name) :: 2])
        learning_rates = {"contour": settings.contour_rate, "symmetry": settings.symmetry_rate}
        self.optimizer = _build_optimizer(settings, learning_rates[branch_name], step_count)
        self.batches = ExampleCache(self._make_batch, settings.pool, settings.reuse)
        self._compiled_update = jax.jit(
            self._update_params, out_shardings=make_replicated_sharding(self.sharding)
        )

    def select_trainable(self, params: Params) -> Params:
        """Returns the part of `params` that this branch's steps update."""
        keys = [self.branch_name] if self.settings.frozen else [BACKBONE_KEY, self.branch_name]
        return {key: params[key] for key in keys}

    def run_step(self, state: TrainState, branch_step: int) -> tuple[TrainState, jax.Array]:
        """Returns the next state and the loss. `state.opt_state` has one entry per branch."""
        params, opt_state, loss = self._compiled_update(
            self.select_trainable(state.params),
            state.opt_state[self.branch_name],
            self.batches[branch_step],
        )
        opt_states = state.opt_state | {self.branch_name: opt_state}
        return TrainState(state.params | params, opt_states), loss

    def _make_batch(self, batch_index: int) -> Crops:
        """Returns crops, with feature maps as their `images` if the backbone is frozen."""
        settings = self.settings
        rng = np.random.default_rng([*self.seed, 1, batch_index])
        indices = range(batch_index * settings.batch_size, (batch_index + 1) * settings.batch_size)
        examples = [get_shuffled_item(self.examples, index, self.seed) for index in indices]
        crops = sample_crops(examples, settings.crop, settings.consensus, rng)
        batch = jax.device_put(crops, self.sharding)
        if not settings.frozen:
            return batch
        feature_maps = _extract_frozen_features(
            self.architecture.backbone, self.backbone_params, batch.images, batch.sizes
        )
        return batch._replace(images=feature_maps)

    def _compute_loss(self, params: Params, batch: Any) -> jax.Array:
        settings = self.settings
        if settings.frozen:
            feature_maps = [features.astype(jnp.float32) for features in batch.images]
        else:
            feature_maps = _extract_features(
                self.architecture.backbone, params[BACKBONE_KEY], batch.images, batch.sizes
            )
        apply_branch: Any = jax.vmap(
            self.architecture.branches[self.branch_name].apply, (None, 0, 0)
        )
        logits = apply_branch({"params": params[self.branch_name]}, feature_maps, batch.sizes)
        return compute_balanced_loss(
            logits, batch.positive, batch.negative, settings.positive_weight, settings.side_weight
        )

    def _update_params(
        self, params: Params, opt_state: optax.OptState, batch: Crops
    ) -> tuple[Params, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(self._compute_loss)(params, batch)
        updates, opt_state = self.optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss


def get_active_branch(phase_lengths: Sequence[int], step: int) -> tuple[str, int]:
    """Returns the branch that trains at `step` of the run, and its count of earlier steps."""
    phase = int(np.searchsorted(np.cumsum(phase_lengths), step, side="right"))
    return BRANCHES[phase % 2], step - sum(phase_lengths[1 - phase % 2 : phase : 2])


def _compute_dataset_checksum(examples: Sequence[BoundaryExample]) -> int:
    return compute_checksum(
        array.tobytes() for example in examples for array in (example.image, example.ground_truth)
    )


def train_branches(
    examples: Mapping[str, Sequence[BoundaryExample]],
    backbone_params: Params,
    settings: ScsdnSettings,
    key: jax.Array,
    checkpoint_directory: Path,
    save_every: int,
    progress: Progress,
) -> Params:
    """Returns the parameters of both branches, and of the backbone unless it is frozen.

    `examples` maps a branch's name to its training set.
    """
    replicated = make_replicated_sharding(make_batch_sharding(settings.batch_size))
    backbone_params = jax.device_put(backbone_params, replicated)
    init_key, *branch_keys = jax.random.split(key, 3)
    trainers = {
        name: _BranchTrainer(name, examples[name], settings, backbone_params, branch_key)
        for name, branch_key in zip(BRANCHES, branch_keys, strict=True)
    }

    @jax.jit
    def init_state(backbone_params: Params, key: jax.Array) -> TrainState:
        params = build_architecture(settings.trunk).init_branch_params(key)
        if not settings.frozen:
            params[BACKBONE_KEY] = backbone_params
        opt_states = {
            name: trainer.optimizer.init(trainer.select_trainable(params))
            for name, trainer in trainers.items()
        }
        return TrainState(params, opt_states)

    def train_step(state: TrainState, step: int) -> tuple[TrainState, jax.Array]:
        active_name, branch_step = get_active_branch(settings.turns, step)
        for idle_name in set(BRANCHES) - {active_name}:
            trainers[idle_name].batches.clear()
        return trainers[active_name].run_step(state, branch_step)

    config_values = dataclasses.asdict(settings) | {
        "seed": jax.random.key_data(key).tolist(),
        "input_checksum": [_compute_dataset_checksum(examples[name]) for name in BRANCHES],
    }
    state = run_training_loop(
        train_step,
        jax.device_put(init_state(backbone_params, init_key), replicated),
        sum(settings.turns),
        checkpoint_directory,
        RunConfig(SCSDN_FAMILY, config_values),
        save_every,
        progress,
    )
    return jax.device_get(state.params)
