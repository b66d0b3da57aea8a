"""Enables the compilation cache, and reports long compilations on a terminal."""

import os
import sys
import threading

import jax
from tqdm import tqdm

from proposal_jax.caching.store import get_default_directory

COMPILATION_NOTICE = "Compiling for these settings and this image size..."

_NOTICE_DELAY_SECONDS = 1.5  # longer than it takes to load a cached executable
_EVENT_PREFIX = "/jax/core/compile/"  # of tracing, lowering and the backend's compilation
_BACKEND_EVENT = "/jax/core/compile/backend_compile_duration"


def enable_compilation_cache() -> None:
    """Enables JAX's persistent cache, in the user's cache directory unless one is configured."""
    if not jax.config.jax_compilation_cache_dir:
        directory = get_default_directory()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return  # a read-only home costs only the compile time
        if not os.access(directory, os.W_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


class _CompilationReporter:
    """Prints one notice per program, once a phase has lasted `_NOTICE_DELAY_SECONDS`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0  # phases nest, and threads compile concurrently
        self._timer: threading.Timer | None = None
        self._has_printed = False

    def record_start(self, event: str, value: float, **metadata: str | int) -> None:
        if not event.startswith(_EVENT_PREFIX):
            return
        with self._lock:
            self._active_count += 1
            if self._active_count == 1 and not self._has_printed:
                self._timer = threading.Timer(_NOTICE_DELAY_SECONDS, self._print_notice)
                self._timer.daemon = True
                self._timer.start()

    def record_end(self, event: str, duration_secs: float, **metadata: str | int) -> None:
        if not event.startswith(_EVENT_PREFIX):
            return
        with self._lock:
            self._active_count = max(self._active_count - 1, 0)
            if not self._active_count and self._timer:
                self._timer.cancel()
                self._has_printed &= event != _BACKEND_EVENT

    def _print_notice(self) -> None:
        self._has_printed = True
        tqdm.write(COMPILATION_NOTICE, sys.stderr)  # above any progress bar


_reporter: _CompilationReporter | None = None


def report_compilations() -> None:
    """From now on, says on stderr when a compilation is under way, if that is a terminal."""
    global _reporter
    if _reporter is None and sys.stderr is not None and sys.stderr.isatty():
        _reporter = _CompilationReporter()
        jax.monitoring.register_scalar_listener(_reporter.record_start)
        jax.monitoring.register_event_duration_secs_listener(_reporter.record_end)
