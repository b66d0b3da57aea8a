"""The table of methods, and the functions that load a method or a network."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np

from proposal_jax.checkpoints import pretrained
from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import (
    METADATA_FILE,
    WEIGHTS_DIRECTORY,
    resolve_model_directory,
    restore_checkpoint,
)
from proposal_jax.core.context import BuildContext
from proposal_jax.core.model import Model
from proposal_jax.core.params import ArrayShapeError, Params
from proposal_jax.core.settings import apply_overrides, get_retraining_fields
from proposal_jax.data.felzenszwalb import segment_felzenszwalb
from proposal_jax.errors import InputError
from proposal_jax.forking import validate_process
from proposal_jax.methods.cascade.settings import (
    ARCHITECTURE_FIELDS,
    CASCADE_PAPER_SETTINGS,
    CascadeSettings,
)
from proposal_jax.methods.contour_symmetry.settings import PAPER_SETTINGS, TUNED_SETTINGS
from proposal_jax.methods.refined.settings import RefinedSettings
from proposal_jax.methods.sas.settings import SearchSettings
from proposal_jax.networks.scsdn.settings import ScsdnSettings
from proposal_jax.utils.files import PathLike

if TYPE_CHECKING:
    from proposal_jax.methods.masks.model import MaskHead
    from proposal_jax.networks.scsdn.model import Network

Method = str | os.PathLike | Model
"""A method's name, a trained model's directory, or a model."""

NetworkLike = Union[str, os.PathLike, "Network"]
"""A shipped network's name, a trained network's directory, or a loaded network."""


class MethodSpec(NamedTuple):
    """How one method is built and trained.

    Functions are named as "module:function" and imported on first use, which keeps Flax and optax
    out of the cascade's start-up.

    Attributes:
        family: identifies the architecture in a saved model. Its rows differ only in settings.
        settings: the default settings: a frozen dataclass, whose type only this family uses.
        build: `(settings, BuildContext) -> Model`.
        train: `(TrainingJob) -> arrays`, if the method learns from boxes. Its shipped model is
            then `weights/<name>`.
        pretraining: the data that training from scratch also depends on, through a backbone.
        results_version: a stopped `generate` job resumes under any release with the same number.
            Increment it whenever the same settings and weights give other boxes, through a change
            to image decoding or tiling too.
        architecture_fields: the settings that fine-tuning cannot change.
        class_filter_field: the setting, if any, that lists the classes to train on. Fine-tuning
            does not inherit its value.
    """

    family: str
    settings: Any
    build: str
    train: str | None = None
    pretraining: str = ""
    results_version: int = 2
    architecture_fields: tuple[str, ...] = ()
    class_filter_field: str | None = None


_CONTOUR_SYMMETRY = MethodSpec(
    "contour_symmetry",
    TUNED_SETTINGS,
    "proposal_jax.methods.contour_symmetry.model:build_contour_symmetry_model",
)
_CASCADE = MethodSpec(
    "cascade",
    CascadeSettings(),
    "proposal_jax.methods.cascade.model:build_cascade_model",
    "proposal_jax.training.cascade.trainer:train_cascade",
    architecture_fields=ARCHITECTURE_FIELDS,
    class_filter_field="classes",
)
METHODS = {
    "contour_symmetry": _CONTOUR_SYMMETRY,
    "contour_symmetry_vgg16": _CONTOUR_SYMMETRY._replace(settings=PAPER_SETTINGS),
    "sas": MethodSpec("sas", SearchSettings(), "proposal_jax.methods.sas.model:build_sas_model"),
    "cascade": _CASCADE,
    "cascade_paper": _CASCADE._replace(settings=CASCADE_PAPER_SETTINGS),
    "refined": MethodSpec(
        "refined",
        RefinedSettings(),
        "proposal_jax.methods.refined.model:build_refined_model",
        "proposal_jax.training.refined.trainer:train_refined",
        pretraining="ImageNet class labels",
        architecture_fields=(*ARCHITECTURE_FIELDS, "backbone"),
        class_filter_field="classes",
    ),
}
DEFAULT_METHOD = "contour_symmetry"
DEFAULT_TRAINABLE_METHOD = "cascade"
NETWORKS = {name: WEIGHTS_DIRECTORY / f"scsdn_{name}" for name in ("light", "vgg16")}


def get_default_settings(trainable_only: bool = False) -> dict[str, Any]:
    """Returns the default settings of every method, by name."""
    return {
        name: spec.settings for name, spec in METHODS.items() if spec.train or not trainable_only
    }


def get_weights_directories() -> dict[str, Path]:
    """Returns the directory of every trainable method's shipped model."""
    return {name: WEIGHTS_DIRECTORY / name for name, spec in METHODS.items() if spec.train}


def get_method_spec(settings: object) -> MethodSpec:
    """Returns the first row whose settings have the same type as `settings`."""
    return next(spec for spec in METHODS.values() if type(spec.settings) is type(settings))


def build_model(
    settings: object,
    arrays: Mapping[str, np.ndarray] | None = None,
    trained_on: str = "",
    trunk_dir: PathLike | None = None,
) -> Model:
    """Returns the model with these settings and, for a trainable method, these `arrays`."""
    context = BuildContext(
        arrays or {},
        trained_on,
        functools.partial(load_backbone, directory=trunk_dir),
        functools.partial(load_network, trunk_dir=trunk_dir),
        segment_felzenszwalb,
    )
    return pkgutil.resolve_name(get_method_spec(settings).build)(settings, context)


def load(
    method: Method = DEFAULT_METHOD,
    max_proposals: int | None = None,
    *,
    settings: object = None,
    trunk_dir: PathLike | None = None,
    working_size: int | None = None,
) -> Model:
    """Loads a proposal method.

    Args:
        method: a method's name, a trained model's directory, or a loaded model.
        max_proposals: the maximum number of boxes per image. Default: 1,000, or a loaded model's.
        settings: overrides by name, or a settings object. Learned settings cannot change.
        trunk_dir: a directory with the backbone's weights. Default: download them.
        working_size: the long side to which an image is resized; raise it above 500 to detect
            small objects. Default: the one that the model was trained at.

    Returns:
        The model, for `propose` or `jax.jit(model.apply)`.

    Raises:
        InputError: if `method` is unknown or damaged, a setting is invalid, or the backbone's
            weights are unavailable.
    """
    validate_process()
    if isinstance(method, Model):
        if settings is not None:
            raise InputError("settings requires a method's name or directory, not a loaded model")
        model = method
    elif isinstance(method, str) and method in METHODS and not METHODS[method].train:
        model = build_model(
            apply_overrides(METHODS[method].settings, settings), trunk_dir=trunk_dir
        )
    else:
        shipped_directories = {name: WEIGHTS_DIRECTORY / name for name in METHODS}
        directory = resolve_model_directory(method, shipped_directories, "method")
        model = _load_trained_model(directory, settings, trunk_dir)
    changes = {"max_proposals": max_proposals, "working_size": working_size}
    return model.replace(**{name: value for name, value in changes.items() if value is not None})


def load_network(network: NetworkLike = "light", *, trunk_dir: PathLike | None = None) -> "Network":
    """Loads a contour and symmetry network.

    Args:
        network: `light`, `vgg16`, a trained network's directory, or a loaded network.
        trunk_dir: a directory with the backbone's `model.safetensors`. Default: download the file
            from the Hugging Face hub, once.

    Returns:
        The network, for `contour_and_symmetry` or `jax.jit(network.apply)`.

    Raises:
        InputError: if `network` is unknown or damaged, or the backbone's weights are unavailable.
    """
    from proposal_jax.networks.scsdn.model import Network  # imports Flax

    validate_process()
    if isinstance(network, Network):
        return network
    directory = resolve_model_directory(network, NETWORKS, "network")
    checkpoint = load_checkpoint(directory)
    return _call_cached(_build_saved_network, directory, checkpoint, _make_absolute(trunk_dir))


def load_mask_head(head: PathLike = "masks", *, trunk_dir: PathLike | None = None) -> "MaskHead":
    """Loads the network that segments the object in a box.

    Args:
        head: `masks`, the shipped head; or a trained head's directory.
        trunk_dir: a directory with the backbone's weights. Default: download them.

    Returns:
        The head, for `predict_masks` or `jax.jit(head.apply)`.

    Raises:
        InputError: if `head` is unknown or damaged, or the backbone's weights are unavailable.
    """
    validate_process()
    directory = resolve_model_directory(head, {"masks": WEIGHTS_DIRECTORY / "masks"}, "mask head")
    checkpoint = load_checkpoint(directory)
    return _call_cached(_build_saved_mask_head, directory, checkpoint, _make_absolute(trunk_dir))


def load_backbone(name: str, directory: PathLike | None = None) -> Params:
    """Returns a backbone's pretrained parameters, from `directory` or else the hub."""
    return _call_cached(pretrained.load_pretrained_backbone, name, _make_absolute(directory))


def load_checkpoint(directory: Path) -> Checkpoint:
    """Returns the checkpoint in a model directory: the same object until it is saved again."""
    status = (directory / METADATA_FILE).stat()
    return _call_cached(restore_checkpoint, directory, version=(status.st_ino, status.st_mtime_ns))


@functools.lru_cache(maxsize=32)
def _call_cached[Result](
    function: Callable[..., Result], *arguments: Hashable, version: Hashable = None
) -> Result:
    """The one cache of stored data and of the models built from it. `version` is only a key."""
    return function(*arguments)


def _make_absolute(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def _load_trained_model(directory: Path, overrides: object, trunk_dir: PathLike | None) -> Model:
    checkpoint = load_checkpoint(directory)
    defaults = {spec.family: spec.settings for spec in METHODS.values() if spec.train}
    with _prefix_errors(directory, InputError):
        if checkpoint.family not in defaults:
            raise InputError(
                f"family is {checkpoint.family!r}: not a proposal method ({', '.join(defaults)}), "
                "or one that needs a newer proposal_jax"
            )
        stored_settings = _call_cached(
            Checkpoint.parse_settings, checkpoint, defaults[checkpoint.family]
        )
    settings = apply_overrides(stored_settings, overrides)
    if names := get_retraining_fields(stored_settings, settings):
        raise InputError(
            f"changing {', '.join(names)} needs training "
            f"({format_changes(names, stored_settings, settings)}): see proposal_jax.train"
        )
    with _prefix_errors(directory, ArrayShapeError):
        return _call_cached(_build_saved_model, checkpoint, settings, _make_absolute(trunk_dir))


def format_changes(names: list[str], stored_settings: object, settings: object) -> str:
    """Returns the requested and the stored values of these settings, for an error message."""
    return "; ".join(
        f"{name} is {getattr(settings, name)!r}, "
        f"but the model was trained with {getattr(stored_settings, name)!r}"
        for name in names
    )


def _build_saved_model(checkpoint: Checkpoint, settings: object, trunk_dir: Path | None) -> Model:
    model = build_model(settings, checkpoint.arrays, checkpoint.trained_on, trunk_dir)
    return model.replace(working_size=checkpoint.working_size)


def _build_saved_network(
    directory: Path, checkpoint: Checkpoint, trunk_dir: Path | None
) -> "Network":
    from proposal_jax.checkpoints.scsdn import SCSDN_FAMILY, build_network  # imports Flax

    with _prefix_errors(directory, InputError):
        if checkpoint.family != SCSDN_FAMILY:
            raise InputError(f"is a {checkpoint.family}, not a contour network ({SCSDN_FAMILY})")
        settings = checkpoint.parse_settings(ScsdnSettings())
    with _prefix_errors(directory, ArrayShapeError):
        return build_network(
            checkpoint,
            settings,
            functools.partial(load_backbone, directory=trunk_dir),
            is_shipped=directory.parent == WEIGHTS_DIRECTORY.resolve(),
        )


def _build_saved_mask_head(
    directory: Path, checkpoint: Checkpoint, trunk_dir: Path | None
) -> "MaskHead":
    from proposal_jax.checkpoints.masks import build_mask_head  # imports Flax
    from proposal_jax.methods.masks.model import MASK_BACKBONE

    backbone_params = load_backbone(MASK_BACKBONE, trunk_dir)
    with _prefix_errors(directory, InputError):
        return build_mask_head(checkpoint, backbone_params)


@contextlib.contextmanager
def _prefix_errors(directory: Path, error_type: type[InputError]) -> Iterator[None]:
    """Adds the path of the model's metadata to the message of an `error_type`."""
    try:
        yield
    except error_type as error:
        raise InputError(f"{directory / METADATA_FILE}: {error}") from error
