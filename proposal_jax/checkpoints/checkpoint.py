"""The content of a saved model or training state, independent of its format version."""

import dataclasses
from typing import Any

import numpy as np

from proposal_jax.core.settings import apply_overrides
from proposal_jax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """Everything that is stored.

    Attributes:
        family: identifies the code that can run `arrays`.
        settings: every setting by name, as JSON values.
        trained_on: a description of the training data.
        arrays: the arrays by name.
        working_size: the one that a model was trained at, if any.
    """

    family: str
    settings: dict[str, Any]
    trained_on: str
    arrays: dict[str, np.ndarray]
    working_size: int | None = None

    def parse_settings[Settings](self, defaults: Settings) -> Settings:
        """Returns `settings` as an instance of the type of `defaults`.

        Raises:
            InputError: if a setting is unknown, invalid or missing. A default can change between
                releases, so only a migration may supply a missing setting.
        """
        settings = apply_overrides(defaults, self.settings)
        if missing_names := sorted(set(vars(settings)) - set(self.settings)):
            raise InputError(f"it lacks setting {missing_names[0]!r}")
        return settings
