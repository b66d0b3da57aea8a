"""Partial application that compares by value."""

import dataclasses
from collections.abc import Callable, Hashable


@dataclasses.dataclass(frozen=True)
class HashablePartial[Result]:
    """Binds the leading arguments of `function`; instances with equal fields are equal.

    `jax.jit` compares the static fields of a `Model` to look up its compiled program. Bound methods
    and `functools.partial` compare by identity, so each `load` would compile again with those.
    """

    function: Callable[..., Result]
    bound_args: tuple[Hashable, ...]

    def __call__(self, *args: object, **kwargs: object) -> Result:
        return self.function(*self.bound_args, *args, **kwargs)
