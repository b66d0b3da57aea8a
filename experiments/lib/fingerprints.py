"""Checksums of what a saved result depends on: the code, the data and the model."""

import dataclasses
import functools
import importlib.metadata
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import proposal_jax
from lib import SCRIPTS_DIRECTORY
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY
from proposal_jax.core.model import Model
from proposal_jax.data.annotations import Annotation
from proposal_jax.utils import files

if TYPE_CHECKING:  # avoids importing Flax
    from proposal_jax.networks.scsdn.model import Network

_PACKAGE_DIRECTORY = Path(proposal_jax.__file__).parent
_SOURCE_PATTERN = "[!.]*.py"
# Prefixes of the distributions that can change a box or a timing, with their device plugins.
_LIBRARY_PREFIXES = re.compile(
    "jax|libtpu|nvidia|flax|optax|numpy|scipy|opencv|pillow|scikit.image", re.IGNORECASE
)


@functools.cache
def _get_library_versions() -> list[str]:
    versions = {
        f"{name} {distribution.version}"
        for distribution in importlib.metadata.distributions()
        if _LIBRARY_PREFIXES.match(name := distribution.metadata.get("Name", ""))
    }
    return [platform.python_version(), *sorted(versions)]


def list_source_files() -> list[Path]:
    """Returns the Python files of the package, the scripts and `lib`."""
    return [
        *sorted(_PACKAGE_DIRECTORY.rglob(_SOURCE_PATTERN)),
        *sorted(SCRIPTS_DIRECTORY.glob(_SOURCE_PATTERN)),
        *sorted((SCRIPTS_DIRECTORY / "lib").rglob(_SOURCE_PATTERN)),
    ]


def fingerprint_code() -> int:
    """Returns a checksum of the source files, the shipped weights and the library versions."""
    paths = [*list_source_files(), WEIGHTS_DIRECTORY]
    checksums = [(path.name, files.compute_path_checksum(path)) for path in paths]
    return files.compute_json_checksum([checksums, _get_library_versions()])


def fingerprint_dataset(dataset: Sequence[Annotation]) -> int:
    """Returns a checksum of each image's id, annotation arrays and undecoded file content."""

    def summarize_image(image: Annotation) -> list[object]:
        arrays = [value.tolist() for value in vars(image).values() if isinstance(value, np.ndarray)]
        return [image.id, arrays, files.compute_path_checksum(image.path)]

    return files.compute_json_checksum([summarize_image(image) for image in dataset])


def fingerprint_model(model: "Model | Network") -> int:
    """Returns a checksum of `model.params` and, for a proposal model, `model.settings`."""
    settings = model.settings if isinstance(model, Model) else None
    settings_checksum = files.compute_json_checksum(settings and dataclasses.asdict(settings))
    return files.compute_json_checksum(
        [files.compute_tree_checksum(model.params), settings_checksum]
    )
