"""A memory budget that threads share."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator


class MemoryBudget:
    """Grants reservations in FIFO order. One above `capacity_bytes` is granted exclusively."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._reset()
        if hasattr(os, "register_at_fork"):  # a child has none of the threads that hold the budget
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._condition = threading.Condition()
        self._queue: collections.deque[object] = collections.deque()
        self._reserved_bytes = 0

    @contextlib.contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Blocks until `byte_count` bytes are free, and holds them. Do not nest reservations."""
        byte_count = min(byte_count, self.capacity_bytes)
        ticket = object()
        with self._condition:
            self._queue.append(ticket)
            try:
                self._condition.wait_for(
                    lambda: (
                        self._queue[0] is ticket
                        and self._reserved_bytes + byte_count <= self.capacity_bytes
                    )
                )
                self._reserved_bytes += byte_count
            finally:
                self._queue.remove(ticket)
                self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()
