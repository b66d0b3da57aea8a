"""The parameters of the head, which is the FPN and the box head, and their stored form."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from proposal_jax.core.params import SEPARATOR, Params, flatten_tree, unflatten_tree
from proposal_jax.methods.refined.box_head import BOX_PREDICTOR_NAME, BoxHead
from proposal_jax.methods.refined.fpn import (
    DENSE_PREDICTOR_NAMES,
    PYRAMID_STRIDES,
    FeaturePyramidNetwork,
    get_input_channels,
)
from proposal_jax.networks.backbones.base import Backbone

# The keys in a model's `params`. Checkpoints store the last two, and checksums follow their order.
CASCADE_KEY = "cascade"
BACKBONE_KEY = "trunk"
FPN_KEY = "neck"
BOX_HEAD_KEY = "judge"

PREDICTOR_PATHS = frozenset(
    {(BOX_HEAD_KEY, BOX_PREDICTOR_NAME)}
    | {(FPN_KEY, name) for name in DENSE_PREDICTOR_NAMES.values()}
)
"""The (module, layer) paths of the output layers."""


def init_head_params(backbone: Backbone, key: jax.Array) -> Params:
    """Returns random parameters for a head on `backbone`."""
    input_side = PYRAMID_STRIDES[-1]
    feature_maps = [
        jnp.zeros((input_side // stride, input_side // stride, channels))
        for stride, channels in zip(PYRAMID_STRIDES, get_input_channels(backbone), strict=True)
    ]
    fpn_key, box_head_key = jax.random.split(key)
    pyramid, fpn_variables = FeaturePyramidNetwork().init_with_output(fpn_key, feature_maps)
    box_head_variables = BoxHead().init(box_head_key, pyramid, pyramid.boxes)
    return {FPN_KEY: fpn_variables["params"], BOX_HEAD_KEY: box_head_variables["params"]}


def flatten_head(params: Params) -> dict[str, np.ndarray]:
    """Returns the head's arrays as a checkpoint stores them, in half precision."""
    return {name: array.astype(np.float16) for name, array in flatten_tree(params).items()}


def unflatten_head(backbone: Backbone, arrays: Mapping[str, np.ndarray]) -> Params:
    """Returns the head's parameters from all of a checkpoint's `arrays`."""
    head_arrays = {
        name: array.astype(np.float32) for name, array in arrays.items() if is_head_array(name)
    }
    template = jax.eval_shape(lambda: init_head_params(backbone, jax.random.key(0)))
    return unflatten_tree(head_arrays, template)


def is_head_array(name: str) -> bool:
    """Returns whether a stored array belongs to the head, as opposed to the cascade."""
    return name.partition(SEPARATOR)[0] in (FPN_KEY, BOX_HEAD_KEY)
