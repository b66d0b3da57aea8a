"""A trained network, as a pure function of padded images."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped, UInt8

from proposal_jax.core.model import static_field, validate_batch
from proposal_jax.core.params import Params
from proposal_jax.networks.layers import mask_padding
from proposal_jax.networks.scsdn.architectures import BACKBONE_KEY, build_architecture
from proposal_jax.networks.scsdn.branch import BranchLogits
from proposal_jax.networks.scsdn.settings import BRANCHES
from proposal_jax.ops.platform import map_batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """One backbone with a contour and a symmetry branch.

    Attributes:
        params: the arrays of the backbone under "trunk", and of the branches under "contour" and
            "symmetry".
        architecture_name: the name of the architecture, as in `ScsdnSettings`.
        trained_on: the data that `params` were learned from.
    """

    params: Any = dataclasses.field(repr=False)
    architecture_name: str = static_field()
    trained_on: str = static_field(default="")

    def compute_maps(
        self, params: Params, image: UInt8[Array, "h w 3"], size: Int[Array, "2"]
    ) -> tuple[Float[Array, "h w"], ...]:
        """Returns one padded image's contour and symmetry maps, which are zero in the padding."""
        backbone, branches = build_architecture(self.architecture_name)
        height, width = image.shape[:2]
        stride = backbone.output_specs[-1].stride
        image = jnp.pad(image, ((0, -height % stride), (0, -width % stride), (0, 0)))
        feature_maps = backbone.apply({"params": params[BACKBONE_KEY]}, image, size)

        def compute_map(name: str) -> Array:
            logits = branches[name].apply({"params": params[name]}, feature_maps, size)
            probabilities = jax.nn.sigmoid(cast(BranchLogits, logits).fused[:height, :width, None])
            return mask_padding(probabilities, size, 1)[:, :, 0]

        return tuple(map(compute_map, BRANCHES))

    def apply(
        self, params: Params, images: Shaped[Array, "..."], sizes: Shaped[Array, "..."]
    ) -> tuple[Float[Array, "b h w"], ...]:
        """Computes both maps for a batch. It is pure, so it can be called inside `jax.jit`.

        Args:
            params: usually `self.params`.
            images: uint8 `[B, H, W, 3]`, padded at the bottom and right.
            sizes: integer `[B, 2]`, the true (height, width) of every image.

        Returns:
            The contour and the symmetry probabilities, both `[B, H, W]` and zero in the padding.

        Raises:
            InputError: if `images` or `sizes` has another dtype or shape.
        """
        validate_batch(images, sizes)
        return map_batch(
            functools.partial(self.compute_maps, params), images, sizes.astype(jnp.int32)
        )
