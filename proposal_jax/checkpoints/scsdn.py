"""Converts between a contour and symmetry network and its checkpoint."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
from flax.traverse_util import unflatten_dict

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import save_checkpoint
from proposal_jax.core.params import SEPARATOR, Params, flatten_tree, unflatten_tree
from proposal_jax.networks.backbones.base import init_backbone_params
from proposal_jax.networks.scsdn.architectures import BACKBONE_KEY, build_architecture
from proposal_jax.networks.scsdn.model import Network
from proposal_jax.networks.scsdn.settings import ScsdnSettings, get_backbone_name

SCSDN_FAMILY = "scsdn"


def save_network(
    params: Params, settings: ScsdnSettings, trained_on: str, directory: Path, overwrite: bool
) -> None:
    """Writes a model directory. `params` includes the backbone unless `settings.frozen`."""
    arrays = flatten_tree(params)
    checkpoint = Checkpoint(SCSDN_FAMILY, dataclasses.asdict(settings), trained_on, arrays)
    save_checkpoint(checkpoint, directory, overwrite)


def build_network(
    checkpoint: Checkpoint,
    settings: ScsdnSettings,
    load_backbone: Callable[[str], Params],
    is_shipped: bool = False,
) -> Network:
    """Returns the network in `checkpoint`, with the pretrained backbone if that was frozen.

    The arrays' shapes are validated by tracing the network's initialization, unless `is_shipped`.
    """
    architecture = build_architecture(settings.trunk)

    def init_stored_params() -> Params:
        key = jax.random.key(0)
        params = architecture.init_branch_params(key)
        if not settings.frozen:
            params[BACKBONE_KEY] = init_backbone_params(architecture.backbone, key)
        return params

    if is_shipped:
        params = unflatten_dict(checkpoint.arrays, sep=SEPARATOR)
    else:
        params = unflatten_tree(checkpoint.arrays, jax.eval_shape(init_stored_params))
    if settings.frozen:
        params[BACKBONE_KEY] = load_backbone(get_backbone_name(settings.trunk))
    return Network(jax.device_put(params), settings.trunk, checkpoint.trained_on)
