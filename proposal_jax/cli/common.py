"""Error reporting and progress bars, for commands and scripts."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from proposal_jax.errors import InputError, format_error


def show_progress[Step](steps: Iterable[Step], description: str, step_count: int) -> Iterable[Step]:
    """Returns `steps` with a progress bar on stderr. In a log file it updates every 10 seconds."""
    return tqdm(steps, description, step_count, mininterval=0.2 if os.isatty(2) else 10)


def print_status(message: str) -> None:
    """Prints `message` on stderr, escaping the control characters that file names can contain."""
    escaped = (char if char.isprintable() else ascii(char)[1:-1] for char in message)
    tqdm.write("".join(escaped), file=sys.stderr)  # keeps a progress bar intact


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Exits with a one-line message instead of a traceback on `InputError` or `OSError`."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {format_error(error)}"
            if error.filename
            else f"error: {error}"
        )
