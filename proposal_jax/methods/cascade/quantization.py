"""The paper's quantization of scale and aspect ratio (its section 3.2)."""

import math

import numpy as np
from jaxtyping import Float, Int

_DENSE_WIDTH_COUNT = 3


def _count_steps(ratio: float, eta: float) -> int:
    """Returns the number of levels that span `ratio`; rounding first keeps exact powers exact."""
    return math.ceil(round(math.log(ratio) / -math.log(eta), 9))


def compute_power_sides(
    eta: float, min_side: float, max_side: float
) -> Float[np.ndarray, "levels"]:
    """Returns the paper's window sides: ascending powers of 1/eta, `min_side` to `max_side`."""
    return (1 / eta) ** np.arange(
        _count_steps(min_side, eta), _count_steps(max_side, eta) + 1, dtype=float
    )


def compute_anchored_sides(
    eta: float, min_side: float, max_side: float
) -> Float[np.ndarray, "levels"]:
    """Returns window sides in steps of 1/eta that cover `min_side` and end at `max_side`."""
    return max_side * eta ** np.arange(_count_steps(max_side / min_side, eta), -1, -1, dtype=float)


def list_width_levels(level_count: int, staggered: bool) -> list[Int[np.ndarray, "_"]]:
    """Returns the widths paired with each height: height level i uses entry `i % len(result)`.

    The paper pairs every height with every width. Staggering keeps the pairs whose levels have
    equal parity. No window is then more than one step, summed over both sides, from a kept size,
    so half the sizes give the guarantee of Proposition 1. The widest windows have so few positions
    that their cost is negligible, and they are paired with every height.
    """
    levels = np.arange(level_count)
    if not staggered:
        return [levels]
    is_wide = levels >= level_count - _DENSE_WIDTH_COUNT
    return [levels[(levels % 2 == parity) | is_wide] for parity in (0, 1)]
