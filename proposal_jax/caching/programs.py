"""Stores traced programs with `jax.export`, so that a later process does not trace them again."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from proposal_jax.caching import keys, store
from proposal_jax.utils import files
from proposal_jax.utils.parallel import shard_function

BatchFunction = Callable[[Any, Any], Sequence[jax.Array]]
"""Takes two trees of arrays, `(shared, batch)`, and returns a tuple of arrays."""


class CachedProgram:
    """Like `jax.jit(shard_function(function, sharding))`. Threads may share one."""

    def __init__(
        self, function: BatchFunction, identity: object, sharding: NamedSharding | None = None
    ) -> None:
        """The `repr` of `identity` must determine `function`, given the package's source."""
        self._function = function
        self._identity = identity
        self._sharding = sharding
        self._lock = threading.Lock()
        self._executables: dict[object, BatchFunction] = {}

    def __call__(self, shared: Any, batch: Any) -> Sequence[jax.Array]:
        leaves, structure = jax.tree.flatten((shared, batch))
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in self._executables:
            with self._lock:
                if signature not in self._executables:
                    self._executables[signature] = self._compile(shared, batch)
        return self._executables[signature](shared, batch)

    def _compile(self, shared: Any, batch: Any) -> BatchFunction:
        """The stored program is that of one shard, so it suits any number of devices."""

        def get_type(array: Any, sharding: NamedSharding | None = None) -> jax.ShapeDtypeStruct:
            shape = sharding.shard_shape(array.shape) if sharding else array.shape
            return jax.ShapeDtypeStruct(shape, array.dtype)

        shard_types = jax.tree.map(lambda array: get_type(array, self._sharding), batch)
        input_types, structure = jax.tree.flatten((jax.tree.map(get_type, shared), shard_types))
        key = keys.compute_key(self._identity, structure, _describe_types(input_types))

        def call_flat(*leaves: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(self._function(*jax.tree.unflatten(structure, leaves)))

        entry = store.read_entry(key)
        if entry is None:
            entry = _serialize(jax.export.export(jax.jit(call_flat))(*input_types))
            store.write_entry(key, entry)
        # A new entry takes this path too, so that JAX's cache sees one program in every process.
        exported = _deserialize(entry, input_types)

        def call_exported(*arguments: Any) -> Sequence[jax.Array]:
            return exported.call(*jax.tree.leaves(arguments))

        program = shard_function(call_exported, self._sharding)
        program.__name__ = store.FILE_PREFIX + key  # JAX names its cache files after it
        lowered = jax.jit(program).lower(shared, batch)
        with _verify_executables(key):
            return lowered.compile()


_programs: dict[object, CachedProgram] = {}


def get_cached_program(
    function: BatchFunction, identity: str, sharding: NamedSharding | None = None
) -> CachedProgram:
    """Returns this process's one `CachedProgram` with this `identity` and `sharding`."""
    return _programs.setdefault((identity, sharding), CachedProgram(function, identity, sharding))


def _describe_types(arrays: Sequence[Any]) -> list[tuple[tuple[int, ...], str]]:
    return [(array.shape, array.dtype.name) for array in arrays]


def _serialize(exported: jax.export.Exported) -> store.Entry:
    """`Exported.serialize` would need flatbuffers, for trees and shardings that are not needed."""
    metadata = {
        "output_types": _describe_types(exported.out_avals),
        "kept_inputs": exported.module_kept_var_idx,
        "uses_global_constants": exported.uses_global_constants,
    }
    return store.Entry(metadata, [np.frombuffer(exported.mlir_module_serialized, np.uint8)])


def _deserialize(entry: store.Entry, input_types: Sequence[Any]) -> jax.export.Exported:
    """Exports an empty function with the same signature, and substitutes the stored module."""

    def make_outputs(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(shape, dtype) for shape, dtype in entry.metadata["output_types"])

    return dataclasses.replace(
        jax.export.export(jax.jit(make_outputs))(*input_types),
        mlir_module_serialized=entry.arrays[0].tobytes(),
        module_kept_var_idx=tuple(entry.metadata["kept_inputs"]),
        uses_global_constants=entry.metadata["uses_global_constants"],
    )


@contextlib.contextmanager
def _verify_executables(key: str) -> Iterator[None]:
    """Deletes a program's damaged files from JAX's cache, and on exit records the new ones.

    JAX writes them in place and without a checksum, and never replaces one that it cannot read.
    """
    record_key = keys.compute_key("executables", key)
    record = store.read_entry(record_key)
    expected_checksums = record.metadata if record else {}
    verified_checksums = {}
    for path in _list_executables(key):
        with contextlib.suppress(OSError):
            checksum = files.compute_path_checksum(path)
            if checksum == expected_checksums.get(path.name):
                verified_checksums[path.name] = checksum
                store.mark_used(path)
            else:
                path.unlink()
    yield
    with contextlib.suppress(OSError):
        new_checksums = {
            path.name: files.compute_path_checksum(path)
            for path in _list_executables(key)
            if path.name not in verified_checksums
        }
        if new_checksums:
            store.write_entry(record_key, store.Entry(verified_checksums | new_checksums))


def _list_executables(key: str) -> list[Path]:
    directory = store.get_directory()
    return list(directory.glob(f"*{store.FILE_PREFIX}{key}*-cache")) if directory else []
