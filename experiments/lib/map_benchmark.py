"""Times a contour and symmetry network, for `benchmark_maps.py`."""

import tempfile
from pathlib import Path

import cv2
import jax
import numpy as np

from lib import timing
from proposal_jax.core.model import WORKING_SIZE
from proposal_jax.data.images import read_image
from proposal_jax.inference import preprocessing
from proposal_jax.inference.maps import contour_and_symmetry, thin
from proposal_jax.networks.scsdn.model import Network
from proposal_jax.registry import load_network
from proposal_jax.utils.markdown import Row

_IMAGE_SIZE = 500, 375  # width and height
_TIMED_ROUND_COUNT = 20


def measure_network(name: str, image_path: Path, batch_size: int) -> Row:
    """Returns the time of the jitted functions, of `contour_and_symmetry` and of the command."""
    network = load_network(name)
    with tempfile.TemporaryDirectory() as directory:
        command_flags = f"--network={name}", f"--draw={directory}/maps.png"
        return {
            "network": name,
            **_measure_device_calls(network, image_path, batch_size),
            **timing.measure_ms_by_image_size(
                lambda path: contour_and_symmetry(path, network), image_path
            ),
            **timing.measure_command_seconds("maps", image_path, *command_flags),
        }


def _measure_device_calls(network: Network, image_path: Path, batch_size: int) -> dict[str, float]:
    """Returns the milliseconds per image, for a batch that is already on the device."""
    image = cv2.resize(read_image(image_path), _IMAGE_SIZE)
    padded_shape = preprocessing.get_bucket_shape(image.shape[:2], WORKING_SIZE)
    images, sizes = jax.device_put(
        preprocessing.pad_batch([image] * batch_size, padded_shape, batch_size)
    )
    inputs = network.params, images, sizes
    compute_contours = jax.jit(lambda *arguments: network.apply(*arguments)[0])
    calls = {
        "both maps, ms": (jax.jit(network.apply), *inputs),
        "contours alone, ms": (compute_contours, *inputs),
        "thin, ms": (jax.jit(jax.vmap(thin)), compute_contours(*inputs), sizes),
    }
    # The calls are interleaved, so that drift in the machine's speed cannot bias their ratio.
    # The first round compiles.
    rounds = [
        [timing.measure_seconds(*call) for call in calls.values()]
        for _ in range(1 + _TIMED_ROUND_COUNT)
    ]
    milliseconds = 1000 * np.median(rounds[1:], axis=0) / batch_size
    return dict(zip(calls, milliseconds.tolist(), strict=True))
