"""Converts between a checkpoint's flat arrays and trees of arrays, and validates their shapes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from proposal_jax.errors import InputError

Params = dict[str, Any]
"""A network's arrays, nested by module and layer name."""

# Joins nested names. Layer names contain dots, and an array's name is also a directory name.
SEPARATOR = "-"


class ArrayShapeError(InputError):
    """A checkpoint's arrays do not have the names and shapes that its settings imply."""


def validate_shapes(
    arrays: Mapping[str, np.ndarray], expected: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises `ArrayShapeError` for the first array that is missing, extra or of another shape."""
    for name in sorted({*arrays, *expected}):
        actual_shape = arrays[name].shape if name in arrays else None
        if actual_shape != expected.get(name):
            raise ArrayShapeError(
                f"the arrays do not fit the settings: the shape of {name!r} is {actual_shape}, "
                f"but {expected.get(name)} is expected"
            )


def flatten_tree(tree: object) -> dict[str, np.ndarray]:
    """Returns the leaves of `tree` by path, such as "neck-lateral4-bias", in leaf order."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=SEPARATOR): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten_tree[Tree](arrays: Mapping[str, np.ndarray], template: Tree) -> Tree:
    """Returns the tree that `flatten_tree` converted to `arrays`.

    Args:
        arrays: the leaves by path.
        template: a tree with the expected structure and shapes, such as from `jax.eval_shape`.

    Raises:
        ArrayShapeError: if the names or shapes of `arrays` differ from those of `template`.
    """
    expected_shapes = {name: leaf.shape for name, leaf in flatten_tree(template).items()}
    validate_shapes(arrays, expected_shapes)
    leaves = [arrays[name] for name in expected_shapes]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
