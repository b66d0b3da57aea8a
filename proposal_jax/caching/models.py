"""Stores built models, so that a later process needs neither Flax, orbax nor the hub.

A restored model has its arrays and settings, and deferred stages. Calling one builds the real
model, which only a program that is not yet cached needs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from proposal_jax import registry
from proposal_jax.caching import keys, store
from proposal_jax.checkpoints.io import fingerprint_model_directory
from proposal_jax.checkpoints.pretrained import list_weight_files
from proposal_jax.core.model import Model
from proposal_jax.core.settings import apply_overrides
from proposal_jax.errors import InputError
from proposal_jax.networks.backbones.registry import BACKBONES
from proposal_jax.ops.nms import SoftNms, select_top_k
from proposal_jax.utils.files import PathLike

_REQUIRED_STAGES = "features", "candidates", "scorer"
_OPTIONAL_STAGES = "segmenter", "box_regressor"
_STAGES_WITH_PARAMS = "features", "compute_maps"
_SPECIAL_FIELDS = "params", "settings", "select", *_REQUIRED_STAGES, *_OPTIONAL_STAGES


class _Source:
    """Builds a model or a network on first use. Its `key` covers the files that it reads."""

    def __init__(self, build: Callable[[], Any], describe_inputs: Callable[[], object]) -> None:
        self._build = build
        self._describe_inputs = describe_inputs
        self._inputs = describe_inputs()
        self.key = keys.compute_key(registry.METHODS, BACKBONES, self._inputs)

    @functools.cached_property
    def model(self) -> Any:
        """The real model or network."""
        with jax.core.eval_context():  # a stage asks for it while being traced
            model = self._build()
        if self._describe_inputs() != self._inputs:
            raise InputError("the model's files changed while the command ran; run it again")
        return model

    def get_entry(self, describe: Callable[[Any], dict[str, Any]]) -> store.Entry:
        """Returns the leaves of the model's `params`, on the device, and `describe(model)`."""
        entry = store.read_entry(self.key)
        if entry is None:
            entry = store.Entry(describe(self.model), jax.tree.leaves(self.model.params))
            store.write_entry(self.key, entry)
        return entry._replace(arrays=jax.device_put(entry.arrays))


@dataclasses.dataclass(frozen=True)
class DeferredStage:
    """The function `name` of the model with this `key`. It takes `params` as a list of leaves."""

    key: str
    name: str
    source: _Source = dataclasses.field(compare=False, repr=False)

    def __call__(self, *arguments: Any) -> Any:
        model = self.source.model
        if self.name in _STAGES_WITH_PARAMS:
            params = jax.tree.unflatten(jax.tree.structure(model.params), arguments[0])
            arguments = params, *arguments[1:]
        return getattr(model, self.name)(*arguments)


class CachedNetwork(NamedTuple):
    """The part of a `Network` that computes one image's maps."""

    params: Sequence[Any]
    compute_maps: DeferredStage


def load_cached_model(
    method: str, settings: Mapping[str, Any] | None = None, trunk_dir: PathLike | None = None
) -> Model:
    """Like `registry.load`, but through the cache. Its `params` are then a list of leaves."""
    build = functools.partial(registry.load, method, settings=settings, trunk_dir=trunk_dir)
    if not _can_cache():
        return build()
    defaults = vars(registry.METHODS[method].settings) if method in registry.METHODS else {}
    values = {**defaults, **(settings or {}), "method": method}
    source = _Source(build, lambda: (values, _describe_files(values.values(), trunk_dir)))
    metadata, leaves = source.get_entry(_describe_model)
    default_settings = next(
        spec.settings for spec in registry.METHODS.values() if spec.family == metadata["family"]
    )
    stages: dict[str, Any] = {
        name: DeferredStage(source.key, name, source) for name in metadata["stages"]
    }
    return Model(
        leaves,
        settings=apply_overrides(default_settings, metadata["settings"]),
        select=SoftNms(**metadata["soft_nms"]) if metadata["soft_nms"] else select_top_k,
        **stages,
        **metadata["fields"],
    )


def load_cached_network(network: str, trunk_dir: PathLike | None = None) -> CachedNetwork | None:
    """Like `registry.load_network`, but through the cache. Returns None if that is disabled."""
    if not _can_cache():
        return None
    source = _Source(
        functools.partial(registry.load_network, network, trunk_dir=trunk_dir),
        lambda: (network, _describe_files([network], trunk_dir)),
    )
    leaves = source.get_entry(lambda _: {}).arrays
    return CachedNetwork(leaves, DeferredStage(source.key, "compute_maps", source))


def identify_program(model: Model) -> str | None:
    """Returns a text that determines `model.apply` in any process.

    It is None unless `model` is from `load_cached_model`, and has no stage of a user's.
    """
    stages = [getattr(model, name) for name in _REQUIRED_STAGES]
    if any(type(stage) is not DeferredStage for stage in stages):
        return None
    if model.select is not select_top_k and type(model.select) is not SoftNms:
        return None
    return repr((stages, _describe_model(model)))


def _can_cache() -> bool:
    """A registered method or backbone from another package has source that no key covers."""
    references = [spec.build for spec in registry.METHODS.values()]
    references += [spec.module for spec in BACKBONES.values()]
    is_built_in = all(reference.startswith("proposal_jax.") for reference in references)
    return is_built_in and store.get_directory() is not None


def _describe_model(model: Model) -> dict[str, Any]:
    """Returns everything but `params` and the stages' code, as JSON data."""
    return {
        "family": registry.get_method_spec(model.settings).family,
        "settings": dataclasses.asdict(model.settings),
        "soft_nms": None if model.select is select_top_k else vars(model.select),
        "stages": [name for name in (*_REQUIRED_STAGES, *_OPTIONAL_STAGES) if getattr(model, name)],
        "fields": {
            field.name: getattr(model, field.name)
            for field in dataclasses.fields(model)
            if field.name not in _SPECIAL_FIELDS
        },
    }


def _describe_files(values: Iterable[object], trunk_dir: PathLike | None) -> list[object]:
    """Describes the model directories among `values`, and the files in `trunk_dir`.

    The source fixes a backbone's checksum, so its file can only become invalid, not different.
    """
    descriptions: list[object] = [trunk_dir]
    for value in values:
        if isinstance(value, str):
            with contextlib.suppress(OSError, ValueError):  # not a model directory
                descriptions.append((value, fingerprint_model_directory(Path(value))))
    for path in list_weight_files(Path(trunk_dir)) if trunk_dir is not None else []:
        status = path.stat()
        descriptions.append((path.absolute(), status.st_size, status.st_mtime_ns))
    return descriptions
