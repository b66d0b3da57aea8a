"""What every method's frozen settings share: documented fields, validation and overrides."""

import dataclasses
import numbers
import os
import typing
from collections.abc import Mapping
from typing import Any

from proposal_jax.errors import InputError

Bounds = tuple[float, float]


def settings_field(
    default: Any, help_text: str, *, requires_training: bool = True, bounds: Bounds | None = None
) -> Any:
    """Returns a dataclass field with a help text, and inclusive bounds if it is a number."""
    return dataclasses.field(
        default=default,
        metadata={"help": help_text, "requires_training": requires_training, "bounds": bounds},
    )


def inference_field(default: Any, help_text: str, bounds: Bounds | None = None) -> Any:
    """Returns a `settings_field` that can change without training."""
    return settings_field(default, help_text, requires_training=False, bounds=bounds)


def get_field_types(field: dataclasses.Field) -> tuple[Any, ...]:
    """Returns the field's type, followed by `NoneType` if it is optional."""
    is_optional = type(None) in typing.get_args(field.type)
    return typing.get_args(field.type) if is_optional else (field.type,)


def validate_settings(settings: Any) -> None:
    """Validates each field's type and bounds, and stores its value as that built-in type."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is not None or type(None) not in get_field_types(field):
            object.__setattr__(settings, field.name, _convert_value(field, value))


def _convert_value(field: dataclasses.Field, value: object) -> object:
    field_type = get_field_types(field)[0]
    arguments = typing.get_args(field_type)
    if typing.get_origin(field_type) is typing.Literal:
        is_valid = value in arguments
        expected = "one of " + ", ".join(map(str, arguments))
        field_type = type(arguments[0])
    elif typing.get_origin(field_type) is tuple:
        is_valid = isinstance(value, list | tuple) and all(
            isinstance(item, arguments[0]) for item in value
        )
        expected = f"a list of {'names' if arguments[0] is str else 'integers'}"
        field_type = tuple
    elif field_type is str:
        is_valid = isinstance(value, str | os.PathLike)
        expected = "a name or a path"
    elif field_type is bool:
        is_valid = isinstance(value, bool)
        expected = "true or false"
    else:
        low, high = field.metadata["bounds"]
        number_type = numbers.Integral if field_type is int else numbers.Real
        is_valid = isinstance(value, number_type) and low <= value <= high
        expected = f"{'an integer' if field_type is int else 'a number'} from {low:g} to {high:g}"
    if not is_valid:
        raise InputError(f"{field.name} must be {expected}, not {value!r}")
    return field_type(value)


def apply_overrides[Settings](
    settings: Settings, overrides: Settings | Mapping[str, Any] | None
) -> Settings:
    """Returns `settings` with fields overridden by name, or `overrides` if it has the same type."""
    if overrides is None:
        return settings
    if type(overrides) is type(settings):
        return typing.cast(Settings, overrides)
    if not isinstance(overrides, Mapping):
        raise InputError(f"settings must be a dict or {type(settings).__name__}, not {overrides!r}")
    names = list(vars(settings))
    if unknown := sorted(set(overrides) - set(names)):
        raise InputError(f"unknown setting {unknown[0]!r}; choose from {', '.join(names)}")
    return type(settings)(**{**vars(settings), **overrides})


def get_retraining_fields(trained: Any, requested: Any) -> list[str]:
    """Returns the names of the fields that differ and that require training."""
    return [
        field.name
        for field in dataclasses.fields(trained)
        if field.metadata["requires_training"]
        and getattr(trained, field.name) != getattr(requested, field.name)
    ]
