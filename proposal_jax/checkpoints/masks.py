"""Converts between a mask head and its checkpoint."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import save_checkpoint
from proposal_jax.core.params import Params, flatten_tree, unflatten_tree
from proposal_jax.errors import InputError
from proposal_jax.methods.masks.model import (
    BACKBONE_KEY,
    MASK_FAMILY,
    MaskHead,
    init_head_params,
)


def save_mask_head(
    params: Params, settings: dict[str, Any], trained_on: str, directory: Path, overwrite: bool
) -> None:
    """Writes a model directory with the neck and the decoder, in half precision."""
    arrays = {name: array.astype(np.float16) for name, array in flatten_tree(params).items()}
    save_checkpoint(Checkpoint(MASK_FAMILY, settings, trained_on, arrays), directory, overwrite)


def build_mask_head(checkpoint: Checkpoint, backbone_params: Params) -> MaskHead:
    """Returns the head in `checkpoint`, on the pretrained backbone."""
    if checkpoint.family != MASK_FAMILY:
        raise InputError(f"family is {checkpoint.family!r}, not a mask head ({MASK_FAMILY!r})")
    arrays = {name: array.astype(np.float32) for name, array in checkpoint.arrays.items()}
    params = unflatten_tree(arrays, jax.eval_shape(lambda: init_head_params(jax.random.key(0))))
    params[BACKBONE_KEY] = backbone_params
    return MaskHead(jax.device_put(params), checkpoint.trained_on)
