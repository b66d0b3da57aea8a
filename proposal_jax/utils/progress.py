"""The interfaces through which long jobs report progress and results."""

from collections.abc import Callable, Iterable
from typing import Any

Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Takes `(steps, description, step_count)`, and yields `steps` while it reports progress."""

Report = Callable[[str], None]
"""Takes one line about intermediate results, as `print` does."""


def no_progress[Step](steps: Iterable[Step], description: str, step_count: int) -> Iterable[Step]:
    """Returns `steps` unchanged: the `Progress` that reports nothing."""
    return steps


def no_report(message: str) -> None:
    """Discards `message`: the `Report` that reports nothing."""
