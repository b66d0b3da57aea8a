"""Keeps the latest checkpoint of a training run, with orbax's `CheckpointManager`."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orbax.checkpoint as ocp

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import restore_checkpoint
from proposal_jax.checkpoints.serialization import (
    build_metadata,
    open_array_handler,
    read_checkpoint,
)
from proposal_jax.utils.files import PathLike

# The manager deletes directories that look like incomplete steps, so it gets a subdirectory that
# holds no file of the user's.
_MANAGED_DIRECTORY = "training_state"
_METADATA_FILE = "checkpoint.json"
_FORMAT_1_PREFIX = "step-"


class SavedStep(NamedTuple):
    """A checkpoint, the number of steps completed before it, and its location."""

    checkpoint: Checkpoint
    step: int
    path: Path


class _StepNameFormat(ocp.step.NameFormat):
    """orbax's standard step names, listed without a glob.

    orbax 0.11 does not escape the directory in its glob, so under a path with brackets it finds no
    step, and a run would silently restart.
    """

    _STANDARD_FORMAT = ocp.step.standard_name_format()

    def build_name(self, step: int) -> str:
        return self._STANDARD_FORMAT.build_name(step)

    def find_step(self, base_path: PathLike, step: int) -> ocp.step.Metadata:
        return self._STANDARD_FORMAT.find_step(base_path, step)

    def find_all(self, base_path: PathLike) -> Iterator[ocp.step.Metadata]:
        for path in Path(base_path).iterdir():
            with contextlib.suppress(ValueError):  # not a step, or an incomplete one
                yield self.find_step(base_path, int(path.name))


@contextlib.contextmanager
def _open_manager(directory: Path) -> Iterator[ocp.CheckpointManager]:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        step_name_format=_StepNameFormat(),
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
    )
    with open_array_handler() as array_handler:
        handlers = {"arrays": array_handler, "metadata": ocp.JsonCheckpointHandler(_METADATA_FILE)}
        with ocp.CheckpointManager(
            (directory / _MANAGED_DIRECTORY).resolve(), options=options, item_handlers=handlers
        ) as manager:
            yield manager


def save_step(checkpoint: Checkpoint, directory: Path, step: int) -> None:
    """Saves the checkpoint after `step` steps, and then deletes the earlier ones."""
    items = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(checkpoint.arrays),
        metadata=ocp.args.JsonSave(build_metadata(checkpoint)),
    )
    with _open_manager(directory) as manager:
        manager.save(step, args=items, force=True)
    _delete_format_1_steps(directory)


def restore_latest_step(directory: Path, array_names: Sequence[str]) -> SavedStep | None:
    """Returns the latest checkpoint in `directory`, or None if there is none.

    `array_names` lists the state's leaves in order, since format 1 stored them by position.
    """
    if (directory / _MANAGED_DIRECTORY).is_dir():
        with _open_manager(directory) as manager:
            if (step := manager.latest_step()) is not None:
                path = directory / _MANAGED_DIRECTORY / str(step)
                items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
                checkpoint = read_checkpoint(
                    path / "metadata" / _METADATA_FILE,
                    path / "arrays",
                    lambda: manager.restore(step, args=items)["arrays"],
                )
                return SavedStep(checkpoint, step, path)
    return _restore_format_1_step(directory, array_names)


def delete_steps(directory: Path) -> None:
    """Deletes every checkpoint in `directory`, and no other file."""
    if (directory / _MANAGED_DIRECTORY).is_dir():
        shutil.rmtree(directory / _MANAGED_DIRECTORY)
    _delete_format_1_steps(directory)


def _list_format_1_steps(directory: Path) -> dict[int, Path]:
    """Returns the model directories, named `step-N`, in which format 1 kept training states."""
    return {
        int(suffix): path
        for path in directory.glob(f"{_FORMAT_1_PREFIX}*")
        if (suffix := path.name.removeprefix(_FORMAT_1_PREFIX)).isdecimal() and path.is_dir()
    }


def _restore_format_1_step(directory: Path, array_names: Sequence[str]) -> SavedStep | None:
    paths = _list_format_1_steps(directory)
    if not paths:
        return None
    step = max(paths)
    stored = restore_checkpoint(paths[step])
    new_names = {f"leaf{index}": name for index, name in enumerate(array_names)}
    arrays = {new_names.get(name, name): array for name, array in stored.arrays.items()}
    checkpoint = Checkpoint(stored.family, stored.settings, stored.trained_on, arrays)
    return SavedStep(checkpoint, step, paths[step])


def _delete_format_1_steps(directory: Path) -> None:
    incomplete_paths = directory.glob(f".{_FORMAT_1_PREFIX}[0-9]*.*")  # from a kill during a save
    for path in [*_list_format_1_steps(directory).values(), *incomplete_paths]:
        shutil.rmtree(path)
