"""Selects training examples as a function of their index alone, so that a run resumes exactly."""

from collections.abc import Callable, Sequence

import numpy as np


def get_shuffled_item[Item](items: Sequence[Item], index: int, seed: Sequence[int]) -> Item:
    """Returns the item at `index` in an infinite sequence of shuffled epochs."""
    epoch, offset = divmod(index, len(items))
    return items[int(np.random.default_rng([*seed, 0, epoch]).permutation(len(items))[offset])]


class ExampleCache[Example]:
    """Caches expensive examples, to use every one of them `reuse_count` times.

    Indices visit the slots round-robin. The slots expire at staggered times, so that old and new
    examples mix. Threads may access the cache concurrently if they use different slots.
    """

    def __init__(
        self, make_example: Callable[[int], Example], slot_count: int, reuse_count: int
    ) -> None:
        self._make_example = make_example
        self._slot_count = slot_count
        self._reuse_count = reuse_count
        self._slots: dict[int, tuple[int, Example]] = {}

    def __getitem__(self, index: int) -> Example:
        cycle, slot = divmod(index, self._slot_count)
        generation = (cycle + slot % self._reuse_count) // self._reuse_count
        example_index = generation * self._slot_count + slot
        if slot not in self._slots or self._slots[slot][0] != example_index:
            self._slots[slot] = (example_index, self._make_example(example_index))
        return self._slots[slot][1]

    def clear(self) -> None:
        """Releases the cached examples, which changes no later result."""
        self._slots.clear()
