"""Scales a method's counts with an image's size, so that a small image takes little time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

_HALVING_SIDES = 256, 128  # a count halves at each of these long sides


class Budget(NamedTuple):
    """A count's reduction for one image.

    An array's capacity follows the padded shape. The number of its rows in use follows the true
    size, so padding changes no result.
    """

    padded_halvings: int
    halvings: Int[Array, ""]

    def get_capacity(self, count: int) -> int:
        """Returns the static number of rows to allocate."""
        return -(-count >> self.padded_halvings)

    def get_limit(self, count: int | Array) -> Int[Array, "..."]:
        """Returns the number of rows to use, which is at most the capacity."""
        return -(-count >> self.halvings)


def compute_budget(
    shape: tuple[int, ...], size: Int[Array, "2"], sides: tuple[int, ...] = _HALVING_SIDES
) -> Budget:
    """Returns the budget of an image of `size` that is padded to `shape`."""
    return Budget(
        sum(max(shape[:2]) <= side for side in sides),
        (size.max() <= jnp.array(sides, jnp.int32)).sum(dtype=jnp.int32),
    )
