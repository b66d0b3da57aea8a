"""The error that invalid input raises."""

import numbers

_MAX_SIDE = 4096


class InputError(ValueError):
    """A file, array or setting that cannot be used. The message is one line and names it."""


def format_error(error: Exception) -> str:
    """Returns the message of another library's error, on one line and without the file name."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, RecursionError):
        return "its content is nested too deeply"
    return " ".join(str(getattr(error, "strerror", None) or error).split())


def validate_integer(name: str, value: object, low: int, high: int) -> None:
    """Raises `InputError` unless `value` is an integer from `low` to `high`."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def parse_size(name: str, size: object) -> tuple[int, int]:
    """Returns the (height, width) that one integer or a pair of them gives."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InputError(f"{name} must be an integer or a (height, width), not {size!r}")
    for side in sides:
        validate_integer(name, side, 1, _MAX_SIDE)
    return int(sides[0]), int(sides[1])
