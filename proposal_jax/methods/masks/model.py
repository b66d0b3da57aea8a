"""The trained mask head, as a pure function of a padded image and its boxes."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped, UInt8

from proposal_jax.core.model import static_field, validate_batch
from proposal_jax.core.params import Params
from proposal_jax.errors import InputError
from proposal_jax.methods.masks.layers import MaskDecoder, MaskNeck, NeckFeatures
from proposal_jax.methods.refined.fpn import (
    PYRAMID_STRIDES,
    extract_backbone_features,
    get_input_channels,
)
from proposal_jax.networks.backbones.base import FeatureMaps
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.ops.boxes import clip_boxes
from proposal_jax.ops.platform import get_block_sizes, map_batch, map_chunks, materialize
from proposal_jax.ops.resize import resize_square

MASK_FAMILY = "masks"
MASK_BACKBONE = "mobilenet_v3"
INPUT_SIDE = 384
BACKBONE_KEY = "backbone"
NECK_KEY = "neck"
DECODER_KEY = "decoder"


def init_head_params(key: Array) -> Params:
    """Returns random parameters for the neck and the decoder."""
    side = PYRAMID_STRIDES[-1]
    channel_counts = get_input_channels(build_backbone(MASK_BACKBONE))
    feature_maps = [
        jnp.zeros((side // stride, side // stride, channels))
        for stride, channels in zip(PYRAMID_STRIDES, channel_counts, strict=True)
    ]
    neck_key, decoder_key = jax.random.split(key)
    image = jnp.zeros((side, side, 3), jnp.uint8)
    features, neck = MaskNeck().init_with_output(neck_key, feature_maps, image)
    decoder = MaskDecoder().init(decoder_key, features, jnp.zeros((1, 4)))
    return {NECK_KEY: neck["params"], DECODER_KEY: decoder["params"]}


def apply_neck(
    params: Params, feature_maps: FeatureMaps, image: UInt8[Array, "s s 3"]
) -> NeckFeatures:
    """Returns the maps of a square image, from its `extract_backbone_features`."""
    return cast(NeckFeatures, MaskNeck().apply({"params": params[NECK_KEY]}, feature_maps, image))


def apply_decoder(
    params: Params, features: NeckFeatures, boxes: Float[Array, "n 4"]
) -> tuple[Array, Array]:
    """Returns the coarse and the final logits of normalized `boxes`."""
    variables = {"params": params[DECODER_KEY]}
    return cast(tuple[Array, Array], MaskDecoder().apply(variables, features, boxes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MaskHead:
    """A network that segments the object in a box.

    Attributes:
        params: the arrays of the backbone, the neck and the decoder.
        trained_on: the data that `params` were learned from.
    """

    params: Any = dataclasses.field(repr=False)
    trained_on: str = static_field(default="")

    def extract_features(
        self, params: Params, image: UInt8[Array, "h w 3"], size: Int[Array, "2"]
    ) -> NeckFeatures:
        """Returns what all boxes of one padded image share."""
        resized = resize_square(image, size, INPUT_SIDE).transpose(2, 0, 1)
        pixels = materialize(jnp.round(resized).astype(jnp.uint8))
        backbone = build_backbone(MASK_BACKBONE)
        feature_maps = extract_backbone_features(backbone, params[BACKBONE_KEY], pixels)
        return materialize(apply_neck(params, feature_maps, pixels))

    def compute_logits(
        self,
        params: Params,
        features: NeckFeatures,
        size: Int[Array, "2"],
        boxes: Float[Array, "n 4"],
    ) -> Float[Array, "n m m"]:
        """Returns the logits over each box, which is in pixels and is clipped to the image."""
        limits = jnp.tile(size[::-1], 2).astype(jnp.float32)[None]
        normalized = clip_boxes(boxes.astype(jnp.float32), size) / limits
        decode = functools.partial(apply_decoder, params, features)
        return map_chunks(lambda chunk: decode(chunk)[1], normalized, get_block_sizes().mask_head)

    def apply(
        self,
        params: Params,
        images: Shaped[Array, "..."],
        sizes: Shaped[Array, "..."],
        boxes: Shaped[Array, "..."],
    ) -> Float[Array, "b n m m"]:
        """Computes the masks of a batch. It is pure, so it can be called inside `jax.jit`.

        Args:
            params: usually `self.params`.
            images: uint8 `[B, H, W, 3]`, padded at the bottom and right.
            sizes: integer `[B, 2]`, the true (height, width) of every image.
            boxes: `[B, N, 4]`, such as those of `Model.apply`. They are clipped to the image.

        Returns:
            `[B, N, 24, 24]` logits on a grid over each box, which are positive on the object.

        Raises:
            InputError: if an array has another dtype or shape.
        """
        validate_batch(images, sizes)
        if boxes.ndim != 3 or boxes.shape[::2] != (len(images), 4):
            raise InputError(f"boxes must be [{len(images)}, N, 4], not {list(boxes.shape)}")

        def segment_image(image: Array, size: Array, boxes: Array) -> Array:
            features = self.extract_features(params, image, size)
            return self.compute_logits(params, features, size, boxes)

        return map_batch(segment_image, images, sizes.astype(jnp.int32), boxes)
