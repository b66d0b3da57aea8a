"""The keys of cache entries. Each covers the package's source, its libraries and JAX's options."""

import functools
import hashlib
import importlib.metadata
import re
import sys
from pathlib import Path

import jax

from proposal_jax.checkpoints.io import METADATA_FILE
from proposal_jax.ops.platform import is_cpu

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARIES = "jax", "jaxlib", "flax", "numpy"
_IRRELEVANT_OPTIONS = re.compile("cache|_log_|logging|traceback|preemption")
# Listed once, since Flax and orbax define further options, and only a cache miss imports them.
_OPTION_NAMES = sorted(name for name in jax.config.values if not _IRRELEVANT_OPTIONS.search(name))


def compute_key(*parts: object) -> str:
    """Returns the key of an entry that is determined by the `repr` of `parts`."""
    option_values = jax.config.values
    options = [(name, option_values[name]) for name in _OPTION_NAMES]
    device = jax.local_devices()[0]
    content = (
        _describe_installation(),
        options,
        device.platform,
        device.device_kind,
        is_cpu(),
        parts,
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]


def is_installation_unchanged() -> bool:
    """Returns whether the files are still those that this process computed its keys from.

    Modules are imported on demand, so after an edit or an upgrade a process can mix two versions.
    """
    return _describe_installation() == _describe_installation.__wrapped__()


@functools.cache
def _describe_installation() -> tuple[str, ...]:
    """Returns the versions, and a digest of the source. A shipped model's JSON has checksums."""
    digest = hashlib.sha256()
    for directory, subdirectories, names in _PACKAGE_DIRECTORY.walk():
        is_model = METADATA_FILE in names
        subdirectories[:] = [] if is_model else sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(names):
            if name == METADATA_FILE or (name.endswith(".py") and not name.startswith(".")):
                digest.update(name.encode() + (directory / name).read_bytes())
    return digest.hexdigest(), sys.version, *map(_get_version, _LIBRARIES)


def _get_version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the module search path
        return importlib.import_module(library).__version__
