"""What the registry gives a method's build function, so that the method reads no file itself."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from proposal_jax.core.params import Params


class BuildContext(NamedTuple):
    """The stored and pretrained resources of one model.

    Attributes:
        arrays: the checkpoint's arrays by name; empty for a method without training.
        trained_on: the checkpoint's description of its training data.
        load_backbone: returns the pretrained parameters of the backbone with this name.
        load_network: returns the `Network` with this name or directory. That class is in a higher
            layer, so the annotation cannot name it.
        segment_felzenszwalb: `(color spaces, scales, pixels) -> labels`, which runs on the host.
    """

    arrays: Mapping[str, np.ndarray]
    trained_on: str
    load_backbone: Callable[[str], Params]
    load_network: Callable[[str], Any]
    segment_felzenszwalb: Callable[[tuple[str, ...], tuple[int, ...], np.ndarray], np.ndarray]
