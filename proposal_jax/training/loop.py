"""The training loop of every network, with checkpoints, resumption and a divergence check."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from proposal_jax.checkpoints import training_state
from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.core.params import ArrayShapeError, Params, flatten_tree, unflatten_tree
from proposal_jax.errors import InputError
from proposal_jax.utils import files
from proposal_jax.utils.progress import Progress, Report, no_progress, no_report

_REPORT_COUNT = 10


class TrainState(NamedTuple):
    """The trainable parameters and the optimizer's state."""

    params: Params
    opt_state: Any  # optax's tree; importing optax here would slow down every start-up


class RunConfig(NamedTuple):
    """Everything that determines a run's result. A run resumes only from an equal one.

    Attributes:
        family: the family of the model in training, which selects a checkpoint's migrations.
        values: the settings, the seed and the input checksums by name, as JSON values.
    """

    family: str
    values: Mapping[str, object]


def run_training_loop[State](
    train_step: Callable[[State, int], tuple[State, jax.Array]],
    state: State,
    step_count: int,
    checkpoint_directory: Path,
    run_config: RunConfig,
    save_every: int,
    progress: Progress = no_progress,
    report: Report = no_report,
) -> State:
    """Returns the state after `step_count` steps, resuming from the latest checkpoint if any.

    Args:
        train_step: `(state, step index) -> (state, loss)`. If it depends on nothing else, a resumed
            run has the same result as an uninterrupted one.
        state: the initial tree of arrays, already on its devices.
        step_count: the total number of steps, including those before a checkpoint.
        checkpoint_directory: keeps the latest checkpoint.
        run_config: identifies the run.
        save_every: the steps between checkpoints. The last step is saved too.
        progress: wraps the remaining steps.
        report: receives the mean loss of every tenth of the run.

    Raises:
        InputError: if the checkpoint is damaged or from another run, or training diverges.
    """
    config_values = json.loads(json.dumps(run_config.values))
    first_step = 0
    if saved := training_state.restore_latest_step(checkpoint_directory, list(flatten_tree(state))):
        _validate_run_config(saved, run_config.family, config_values)
        state = _restore_state(saved, state)
        first_step = saved.step
    device_count = len(jax.tree.leaves(state)[0].devices())
    title = f"Training on {device_count} device{'s' * (device_count > 1)}"
    losses = []
    for step in progress(range(first_step, step_count), title, step_count - first_step):
        state, loss = train_step(state, step)
        completed_count = step + 1
        should_save = completed_count % save_every == 0 or completed_count == step_count
        arrays = jax.device_get(flatten_tree(state)) if should_save else {}
        if not math.isfinite(loss) or not all(np.isfinite(leaf).all() for leaf in arrays.values()):
            raise InputError(
                f"training diverged at step {completed_count}, with a loss of {float(loss):g}; "
                "lower the learning rate"
            )
        losses.append(float(loss))
        if (
            completed_count % math.ceil(step_count / _REPORT_COUNT) == 0
            or completed_count == step_count
        ):
            report(f"Step {completed_count} of {step_count}: loss {np.mean(losses):.3f}")
            losses.clear()
        if should_save:
            description = f"{completed_count} steps"
            checkpoint = Checkpoint(run_config.family, config_values, description, arrays)
            training_state.save_step(checkpoint, checkpoint_directory, completed_count)
    return state


def delete_checkpoints(checkpoint_directory: Path) -> None:
    """Deletes a run's checkpoints, and `checkpoint_directory` if it then is empty."""
    training_state.delete_steps(checkpoint_directory)
    if not any(checkpoint_directory.iterdir()):
        checkpoint_directory.rmdir()


def _validate_run_config(
    saved: training_state.SavedStep, family: str, values: Mapping[str, object]
) -> None:
    stored_values = {"family": saved.checkpoint.family, **saved.checkpoint.settings}
    requested_values = {"family": family, **values}
    if difference := files.describe_difference(stored_values, requested_values, "the checkpoint"):
        raise InputError(f"{saved.path}: {difference}; choose another directory")


def _restore_state[State](saved: training_state.SavedStep, template: State) -> State:
    try:
        state = unflatten_tree(saved.checkpoint.arrays, template)
    except ArrayShapeError as error:
        raise InputError(f"{saved.path}: {error}") from error
    return jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, template))
