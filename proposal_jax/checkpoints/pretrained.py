"""Reads a backbone's weights from the Hugging Face hub or a directory, in Flax's layout."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors

from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY
from proposal_jax.core.params import Params
from proposal_jax.errors import InputError, format_error
from proposal_jax.networks.backbones.registry import BACKBONES, PretrainedWeights, build_backbone
from proposal_jax.utils.files import PathLike, compute_checksum

LAYER_NAMES_PATH = WEIGHTS_DIRECTORY / "backbone_layers.json"
"""`trace_layer_names` of the built-in backbones, which saves half a second of every first load."""

_FILE_NAME = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 2_000_000  # epoll and poll take milliseconds as a 32-bit int
_NORM_EPSILON = 1e-5  # PyTorch's default

NormNames = Mapping[str, str | None]
"""Maps every convolution's name to that of the batch normalization after it, if any."""


def load_pretrained_backbone(name: str, directory: PathLike | None) -> Params:
    """Returns the parameters of the backbone with this `name`, from `directory` or else the hub."""
    backbone = build_backbone(name)
    stored_names = json.loads(LAYER_NAMES_PATH.read_bytes())
    layer_names = stored_names.get(BACKBONES[name].module) or trace_layer_names(name)
    norm_names = {layer_name: backbone.get_norm_name(layer_name) for layer_name in layer_names}
    return read_backbone_weights(BACKBONES[name].weights, norm_names, directory)


def trace_layer_names(name: str) -> list[str]:
    """Returns the names of a backbone's convolutions, by tracing its initialization."""
    from proposal_jax.networks.backbones.base import init_backbone_params  # imports Flax

    backbone = build_backbone(name)
    return list(jax.eval_shape(lambda: init_backbone_params(backbone, jax.random.key(0))))


def read_backbone_weights(
    source: PretrainedWeights, norm_names: NormNames, directory: PathLike | None
) -> Params:
    """Returns the `kernel` and `bias` of every convolution in `norm_names`."""
    if directory is not None:
        return _read_weights(_find_file(source, Path(directory)), source, norm_names)

    import huggingface_hub  # slow to import

    # A valid cached copy needs no request, whichever revision it was downloaded as.
    for revision in (source.revision, "main"):
        cached_path = huggingface_hub.try_to_load_from_cache(
            source.repository, _FILE_NAME, revision=revision
        )
        if isinstance(cached_path, str):
            with contextlib.suppress(InputError):
                return _read_weights(Path(cached_path), source, norm_names)

    # Not forced at first, so that concurrent processes share one download.
    path = _download_file(source, force=False)
    with contextlib.suppress(InputError):
        return _read_weights(path, source, norm_names)
    # A forced download replaces the blob, but can keep a snapshot entry that does not link to it.
    with contextlib.suppress(OSError):
        path.unlink()
    return _read_weights(_download_file(source, force=True), source, norm_names)


def _read_weights(path: Path, source: PretrainedWeights, norm_names: NormNames) -> Params:
    """Raises `InputError` unless these layers' tensors in `path` match `source.crc32`."""
    prefixes = tuple(f"{name}." for pair in norm_names.items() for name in pair if name)
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            names = sorted(name for name in stored.keys() if name.startswith(prefixes))  # noqa: SIM118
            tensors = {name: stored.get_tensor(name) for name in names}
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: cannot read the backbone's weights: {format_error(error)}"
        ) from error
    message = f"{path}: is damaged, or is not the file at {_format_url(source)}"
    checksum = compute_checksum(tensor.tobytes() for tensor in tensors.values())
    if checksum != source.crc32:
        raise InputError(
            f"{message}: crc32 is 0x{checksum:08X}, but 0x{source.crc32:08X} is expected"
        )
    try:
        return {
            layer_name: _convert_layer(tensors, layer_name, norm_name)
            for layer_name, norm_name in norm_names.items()
        }
    except KeyError as error:  # the checksum does not cover the tensors' names
        raise InputError(f"{message}: {format_error(error)}") from error


def _format_url(source: PretrainedWeights) -> str:
    return f"https://huggingface.co/{source.repository}/resolve/{source.revision}/{_FILE_NAME}"


def _clamp_hub_timeouts() -> None:
    """Limits the hub's timeouts to 23 days, since its HTTP client overflows on much longer ones.

    The hub reads them from environment variables, which take precedence over any argument.
    """
    from huggingface_hub import constants as hub_constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(hub_constants, name, min(getattr(hub_constants, name), _MAX_TIMEOUT_SECONDS))


def _download_file(source: PretrainedWeights, *, force: bool) -> Path:
    """Returns the pinned revision's path in the hub's cache. `force` replaces a cached copy."""
    import huggingface_hub

    _clamp_hub_timeouts()
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                source.repository, _FILE_NAME, revision=source.revision, force_download=force
            )
        )
    except Exception as error:  # the types depend on the HTTP library of the hub's version
        cache_state = "the cached copy is damaged" if force else "no valid copy is cached"
        raise InputError(
            f"cannot download the backbone ({type(error).__name__}), and {cache_state}. Put "
            f"{_format_url(source)} ({source.megabytes} MB) in a directory and pass that as "
            "trunk_dir. The methods sas, cascade and cascade_paper need no download."
        ) from error


def list_weight_files(directory: Path) -> list[Path]:
    """Returns the files in `directory` that any backbone could be read from."""
    return [path for spec in BACKBONES.values() for path in _list_files(spec.weights, directory)]


def _list_files(source: PretrainedWeights, directory: Path) -> list[Path]:
    """Prefers a subdirectory named after the model, so that `directory` can hold several."""
    paths = directory / Path(source.repository).name / _FILE_NAME, directory / _FILE_NAME
    return [path for path in paths if path.is_file()]


def _find_file(source: PretrainedWeights, directory: Path) -> Path:
    for path in _list_files(source, directory):
        return path
    raise InputError(f"{directory}: has no {_FILE_NAME}; download it from {_format_url(source)}")


def _convert_layer(
    tensors: Mapping[str, np.ndarray], layer_name: str, norm_name: str | None
) -> dict[str, np.ndarray]:
    """Returns a PyTorch convolution in Flax's layout, with its batch normalization folded in."""
    kernel = tensors[f"{layer_name}.weight"].transpose(2, 3, 1, 0)
    if norm_name is None:
        return {"kernel": kernel, "bias": tensors[f"{layer_name}.bias"]}
    std = np.sqrt(tensors[f"{norm_name}.running_var"] + _NORM_EPSILON)
    scale = tensors[f"{norm_name}.weight"] / std
    mean = tensors[f"{norm_name}.running_mean"] - tensors.get(f"{layer_name}.bias", 0)
    return {"kernel": kernel * scale, "bias": tensors[f"{norm_name}.bias"] - scale * mean}
