"""The architecture of the network for every value of the setting `trunk`."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from proposal_jax.core.params import Params
from proposal_jax.networks.backbones.base import MAX_STRIDE, Backbone
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.networks.scsdn.branch import Branch, Buffer
from proposal_jax.networks.scsdn.settings import BRANCHES, get_backbone_name

BACKBONE_KEY = "trunk"
"""The key of the backbone's arrays in a network's `params`, beside those in `BRANCHES`."""

# The buffer of a branch at every stride that it reads.
_DEFAULT_BUFFERS = {
    "contour": {
        2: Buffer(16),
        4: Buffer(32, (1,)),
        8: Buffer(48, (1,)),
        16: Buffer(48, (1,)),
        32: Buffer(32),
    },
    "symmetry": {
        4: Buffer(16, (1,)),
        8: Buffer(32, (1, 2)),
        16: Buffer(48, (1, 2)),
        32: Buffer(32),
    },
}
_MAX_EXPANSION = 2  # a default buffer's channels, relative to those of its feature map
_PAPER_BUFFERS = tuple(map(Buffer, (8, 32, 64, 64, 64)))


class Architecture(NamedTuple):
    """A network's backbone, and its branches by name."""

    backbone: Backbone
    branches: dict[str, Branch]

    def init_branch_params(self, key: jax.Array) -> Params:
        """Returns random parameters for both branches."""
        size = jnp.array([MAX_STRIDE, MAX_STRIDE])
        feature_maps = [
            jnp.zeros((MAX_STRIDE // spec.stride, MAX_STRIDE // spec.stride, spec.channels))
            for spec in self.backbone.output_specs
        ]
        _, *branch_keys = jax.random.split(key, 3)  # the first is reserved for the backbone
        return {
            name: self.branches[name].init(branch_key, feature_maps, size)["params"]
            for name, branch_key in zip(BRANCHES, branch_keys, strict=True)
        }


def build_architecture(name: str) -> Architecture:
    """Returns the paper's architecture for "vgg16", and the default one for any other backbone."""
    backbone = build_backbone(get_backbone_name(name))
    if name == "vgg16":
        branch = Branch(backbone.output_specs, _PAPER_BUFFERS, top_down=False)
        return Architecture(backbone, dict.fromkeys(BRANCHES, branch))
    branches = {
        branch_name: _build_default_branch(backbone, buffers)
        for branch_name, buffers in _DEFAULT_BUFFERS.items()
    }
    return Architecture(backbone, branches)


def _build_default_branch(backbone: Backbone, buffers_by_stride: Mapping[int, Buffer]) -> Branch:
    buffers = tuple(
        buffer._replace(channels=min(buffer.channels, _MAX_EXPANSION * spec.channels))
        for spec in backbone.output_specs
        if (buffer := buffers_by_stride.get(spec.stride))
    )
    return Branch(backbone.output_specs, buffers, top_down=True)
