"""Checks that stored output was produced with the configuration that is now requested."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proposal_jax.errors import InputError
from proposal_jax.utils.files import describe_difference

REMEDY = "choose another --workdir, or pass --overwrite"


def validate_same_config(
    path: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Raises `InputError` if `path` was written with a configuration other than `requested`."""
    if difference := describe_difference(stored, requested):
        raise InputError(f"{path}: has a different configuration: {difference}; {REMEDY}")
