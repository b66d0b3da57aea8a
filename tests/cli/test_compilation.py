import io
import sys
import threading

import jax
import pytest

from proposal_jax.cli import compilation


class RecordingStream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.has_line = threading.Event()

    def write(self, text):
        length = super().write(text)
        if text.endswith("\n"):
            self.has_line.set()
        return length


@pytest.fixture
def start_reporting(monkeypatch):
    def start_with_stream(is_terminal, delay_seconds):
        monkeypatch.setattr(sys, "stderr", RecordingStream(is_terminal))
        monkeypatch.setattr(compilation, "_NOTICE_DELAY_SECONDS", delay_seconds)
        compilation.report_compilations()
        return sys.stderr

    monkeypatch.setattr(compilation, "_reporter", None)
    yield start_with_stream
    if compilation._reporter:
        jax.monitoring.unregister_scalar_listener(compilation._reporter.record_start)
        jax.monitoring.unregister_event_duration_listener(compilation._reporter.record_end)


def test_report_compilations_terminal_gets_one_notice_during_each(start_reporting):
    stream = start_reporting(is_terminal=True, delay_seconds=0)

    def wait_for_notice(x):
        assert stream.has_line.wait(60)
        return -x

    for value in (1, 1.0):
        stream.has_line.clear()
        jax.jit(wait_for_notice)(value)
    assert stream.getvalue().splitlines() == [compilation.COMPILATION_NOTICE] * 2


def test_report_compilations_short_compilation_cancels_notice(start_reporting):
    stream = start_reporting(is_terminal=True, delay_seconds=3600)
    jax.jit(lambda x: -x)(1)
    assert compilation._reporter._timer.finished.is_set()
    assert not stream.getvalue()


def test_report_compilations_redirected_stderr_has_no_reporter(start_reporting):
    start_reporting(is_terminal=False, delay_seconds=0)
    assert compilation._reporter is None
