"""Upgrades stored data from an earlier format version to the current one.

To add a setting, append a step to `CHECKPOINT_MIGRATIONS`, which increments `FORMAT_VERSION`:

    lambda checkpoint: add_setting(checkpoint, {"cascade", "refined"}, "name", previous_behavior)

The same steps upgrade saved models and training checkpoints. Never edit a released step.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.errors import InputError

type Migration[Data] = Callable[[Data], Data]


def validate_format_version(stored_version: object, migrations: Sequence[object]) -> None:
    """Raises `InputError` unless `stored_version` is from 1 to `len(migrations) + 1`."""
    current_version = len(migrations) + 1
    if type(stored_version) is not int or stored_version < 1:
        raise InputError(f"the format version must be a positive integer, not {stored_version!r}")
    if stored_version > current_version:
        raise InputError(
            f"the format version is {stored_version}, but this release reads up to "
            f"{current_version}, so it needs a newer proposal_jax"
        )


def apply_migrations[Data](
    data: Data, stored_version: int, migrations: Sequence[Migration[Data]]
) -> Data:
    """Returns `data` in the current version of its format, which is `len(migrations) + 1`.

    Args:
        data: the content as it was stored.
        stored_version: its format version, counted from 1.
        migrations: `migrations[i]` converts version `i + 1` to version `i + 2`.

    Raises:
        InputError: if `stored_version` is invalid or newer than the current version.
    """
    validate_format_version(stored_version, migrations)
    for migrate in migrations[stored_version - 1 :]:
        data = migrate(data)
    return data


def add_setting(
    checkpoint: Checkpoint, families: Collection[str], name: str, value: object
) -> Checkpoint:
    """Returns `checkpoint` with one more setting, if it belongs to one of the `families`."""
    if checkpoint.family not in families:
        return checkpoint
    return dataclasses.replace(checkpoint, settings={name: value} | checkpoint.settings)


def _migrate_to_version_2(checkpoint: Checkpoint) -> Checkpoint:
    """Records the backbone of `refined`, and the family of a training checkpoint."""
    if checkpoint.family == "training_state":
        new_names = {"data set": "input_checksum", "data set or starting model": "input_checksum"}
        settings = {new_names.get(name, name): value for name, value in checkpoint.settings.items()}
        family = "scsdn" if "turns" in settings else "refined"
        checkpoint = dataclasses.replace(checkpoint, family=family, settings=settings)
    return add_setting(checkpoint, {"refined"}, "backbone", "mobilenet_v3")


CHECKPOINT_MIGRATIONS: list[Migration[Checkpoint]] = [_migrate_to_version_2]
FORMAT_VERSION = len(CHECKPOINT_MIGRATIONS) + 1
