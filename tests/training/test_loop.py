from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import proposal_jax as pj
from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import save_checkpoint
from proposal_jax.checkpoints.training_state import restore_latest_step
from proposal_jax.training.loop import RunConfig, delete_checkpoints, run_training_loop

INITIAL_STATE = {"total": np.float32(0), "count": np.int32(0)}
RUN_CONFIG = RunConfig("scsdn", {"turns": (1, 2), "rate": 1})
VALUES = [1.0, 2, 4, 8, 16, 32, 64]


def run_summation(directory, values, step_count, save_every, config=RUN_CONFIG, state=None):
    """Sums `values`, one per step. Returns the final state and the indices of the steps run."""
    executed_steps = []

    def add_value(state, step):
        executed_steps.append(step)
        return {"total": state["total"] + values[step], "count": state["count"] + 1}, 1.0

    state = jax.device_put(state or INITIAL_STATE)
    state = run_training_loop(add_value, state, step_count, directory, config, save_every)
    return state, executed_steps


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("name", ["run", "a modèle [1] #?%20*"])
def test_loop_interrupted_run_resumes_and_keeps_latest_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = Path(name)
    with pytest.raises(IndexError):
        run_summation(directory, VALUES[:5], 7, 2)
    state, executed_steps = run_summation(directory, VALUES, 7, 2)
    assert state == {"total": 127, "count": 7}
    assert executed_steps == [4, 5, 6]
    assert list_names(directory / "training_state") == ["7"]


def test_loop_interrupted_save_resumes_from_previous_checkpoint(tmp_path, monkeypatch):
    run_summation(tmp_path, VALUES, 2, 2)

    def interrupt_save(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", interrupt_save)
        with pytest.raises(KeyboardInterrupt):
            run_summation(tmp_path, VALUES, 4, 2)
    assert len(list_names(tmp_path / "training_state")) == 2
    state, executed_steps = run_summation(tmp_path, VALUES, 3, 2)
    assert state == {"total": 7, "count": 3}
    assert executed_steps == [2]
    assert list_names(tmp_path / "training_state") == ["3"]


def test_loop_unrelated_files_are_kept(tmp_path):
    for name in ("1", "step-notes", "step_1"):
        (tmp_path / name).mkdir()
    (tmp_path / "step-9").touch()
    expected = list_names(tmp_path)
    run_summation(tmp_path, VALUES, 3, 1)
    delete_checkpoints(tmp_path)
    assert list_names(tmp_path) == expected


def test_loop_format_1_checkpoint_resumes_and_is_replaced(tmp_path):
    arrays = {"leaf0": np.array(2, np.int32), "leaf1": np.array(3, np.float32)}
    checkpoint = Checkpoint("scsdn", {"turns": [1, 2], "rate": 1}, "2 steps", arrays)
    save_checkpoint(checkpoint, tmp_path / "step-2")
    (tmp_path / ".step-4.half_written").mkdir()
    state, executed_steps = run_summation(tmp_path, VALUES, 4, 2)
    assert state == {"total": 15, "count": 4}
    assert executed_steps == [2, 3]
    assert list_names(tmp_path) == ["training_state"]


def test_loop_other_run_config_raises_with_both_values(tmp_path):
    run_summation(tmp_path, VALUES, 1, 1)
    config = RunConfig("scsdn", {"turns": (1, 2), "rate": 2})
    with pytest.raises(pj.InputError, match="1: rate is 2, but the checkpoint was written with 1;"):
        run_summation(tmp_path, VALUES, 1, 1, config)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (INITIAL_STATE | {"total": np.zeros(2)}, r"'total' is \(\), but \(2,\) is expected"),
        ({"sum": np.float32(0), "count": np.int32(0)}, r"'sum' is None, but \(\) is expected"),
    ],
)
def test_loop_other_state_structure_names_array(state, message, tmp_path):
    run_summation(tmp_path, VALUES, 1, 1)
    with pytest.raises(pj.InputError, match=message):
        run_summation(tmp_path, VALUES, 2, 1, state=state)


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_loop_damaged_array_raises(corrupt_file, tmp_path):
    run_summation(tmp_path, VALUES, 1, 1)
    corrupt_file(tmp_path / "training_state/1/arrays/total/0")
    with pytest.raises(pj.InputError, match="arrays are missing or damaged"):
        run_summation(tmp_path, VALUES, 2, 1)


@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_loop_non_finite_loss_raises(loss, tmp_path):
    def train_step(state, step):
        return state, loss if step == 3 else 1.0

    with pytest.raises(pj.InputError, match="diverged at step 4"):
        run_training_loop(train_step, jax.device_put(INITIAL_STATE), 9, tmp_path, RUN_CONFIG, 3)
    assert list_names(tmp_path / "training_state") == ["3"]


def test_loop_non_finite_state_is_not_saved(tmp_path):
    with pytest.raises(pj.InputError, match="diverged at step 2"):
        run_summation(tmp_path, [5.0, np.nan], 2, 1)
    assert restore_latest_step(tmp_path, []).checkpoint.arrays == {"total": 5, "count": 1}
