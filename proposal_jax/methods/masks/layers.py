"""The mask head's two modules: a neck that runs once per image, and a U-Net for each box."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from proposal_jax.networks.backbones.base import FeatureMaps
from proposal_jax.networks.layers import make_conv, make_dense, make_predictor, upsample_2x
from proposal_jax.ops.platform import PRECISION
from proposal_jax.ops.roi_align import roi_align

MASK_SIDE = 24  # cells across a box
_CONTEXT_CELLS = 4  # on each side of it
_GRID_SIDE = MASK_SIDE + 2 * _CONTEXT_CELLS
_NECK_CHANNELS = {32: 48, 16: 48, 8: 32}
_DETAIL_CHANNELS = 8
_EMBEDDING_CHANNELS = 16
PREDICTOR_NAMES = "coarse_logits", "fine_logits"


class NeckFeatures(NamedTuple):
    """One image's maps, which every box is pooled from."""

    semantic: Float[Array, "_ _ _"]  # at stride 8
    detail: Float[Array, "_ _ _"]  # at stride 4
    colors: Float[Array, "_ _ 3"]  # at stride 2


def _average_blocks(x: Float[Array, "*b h w c"]) -> Float[Array, "*b y x c"]:
    """Halves the resolution."""
    rows = x[..., ::2, :, :] + x[..., 1::2, :, :]
    return (rows[..., ::2, :] + rows[..., 1::2, :]) / 4


def _repeat_cells(x: Float[Array, "n h w c"]) -> Float[Array, "n 2*h 2*w c"]:
    return x.repeat(2, axis=1).repeat(2, axis=2)


class MaskNeck(nn.Module):
    """Merges the backbone's feature maps top-down."""

    @nn.compact
    def __call__(self, feature_maps: FeatureMaps, image: UInt8[Array, "s s 3"]) -> NeckFeatures:
        """Takes the result of `extract_backbone_features`, and its input."""
        x = None
        for (stride, channels), features in zip(
            _NECK_CHANNELS.items(), feature_maps[::-1], strict=False
        ):
            lateral = make_dense(channels, f"lateral{stride}")(features)
            if x is not None:
                lateral += upsample_2x(make_dense(channels, f"down{stride}")(nn.relu(x)))
            x = lateral
        detail = make_dense(_DETAIL_CHANNELS, "lateral4")(feature_maps[0])
        return NeckFeatures(lateral, detail, _average_blocks(image.astype(jnp.float32) / 64 - 2))


def _build_position_planes(side: int) -> Float[np.ndarray, "side side 5"]:
    """Returns whether each cell is in the box, its offsets from the center, and their squares."""
    centers = ((np.arange(side) + 0.5) / side - 0.5) * 2 * _GRID_SIDE / MASK_SIDE
    y, x = np.meshgrid(centers, centers, indexing="ij")
    is_inside = np.maximum(abs(x), abs(y)) < 1
    return np.stack([is_inside, x, y, x * x, y * y], axis=-1, dtype=np.float32)


def _crop_context(logits: Float[Array, "n side side"]) -> Float[Array, "n _ _"]:
    margin = _CONTEXT_CELLS * logits.shape[1] // _GRID_SIDE
    return logits[:, margin:-margin, margin:-margin]


class MaskDecoder(nn.Module):
    """Predicts a mask at half resolution, and refines it along the image's details.

    Cells attend to those with a similar embedding. That tells each whether its appearance also
    occurs outside the box, and later inside the coarse mask: cues that do not depend on the class.
    """

    @nn.compact
    def __call__(
        self, features: NeckFeatures, boxes: Float[Array, "n 4"]
    ) -> tuple[Float[Array, "n _ _"], Float[Array, "n m m"]]:
        """Returns the coarse and the final logits over each normalized box."""
        count = len(boxes)
        side = _GRID_SIDE // 2
        sizes = boxes[:, 2:] - boxes[:, :2]
        regions = boxes + jnp.concatenate([-sizes, sizes], axis=1) * (_CONTEXT_CELLS / MASK_SIDE)
        input_side = 2 * len(features.colors)

        def pool(feature_map: Array, output_side: int, is_centered: bool = False) -> Array:
            # A backbone's first cell is centered on the first pixel, not on its own block.
            shift = 0 if is_centered else 0.5 / len(feature_map) - 0.5 / input_side
            return roi_align(feature_map, regions + shift, output_side, len(feature_map))

        def convolve(x: Array, channels: int, name: str, stride: int = 1) -> Array:
            return nn.relu(make_conv(channels, 3, name, stride)(x))

        def tile(planes: np.ndarray) -> Array:
            return jnp.broadcast_to(planes, (count, *planes.shape))

        colors = pool(features.colors, _GRID_SIDE, is_centered=True)
        colors -= colors.mean(axis=(1, 2), keepdims=True)
        colors *= jax.lax.rsqrt(jnp.square(colors).mean(axis=(1, 2, 3), keepdims=True) + 0.05)
        details = jnp.concatenate([pool(features.detail, _GRID_SIDE), colors], axis=-1)
        positions = tile(_build_position_planes(side))
        inputs = [pool(features.semantic, side), _average_blocks(details), positions]

        embeddings = make_dense(_EMBEDDING_CHANNELS, "embedding")(jnp.concatenate(inputs, axis=-1))
        embeddings = embeddings.reshape(count, side * side, -1) / 2
        products = jnp.einsum("nic,njc->nij", embeddings, embeddings, precision=PRECISION)
        norms = jnp.square(embeddings).sum(axis=-1) / 2
        affinities = jnp.exp(jnp.maximum(products - norms[:, :, None] - norms[:, None], -20))

        def attend(values: Array) -> Array:
            """Returns the affinity-weighted mean of `values`, and the log of the total weight."""
            columns = jnp.pad(
                values.reshape(count, side * side, -1), ((0, 0), (0, 0), (0, 1)), constant_values=1
            )
            sums = jnp.matmul(affinities, columns, precision=PRECISION).reshape(
                count, side, side, -1
            )
            totals = sums[..., -1:]
            return jnp.concatenate([4 * sums[..., :-1] / totals - 2, jnp.log(totals) / 2], axis=-1)

        inputs.append(attend(positions))
        fine = nn.relu(make_dense(32, "input16")(jnp.concatenate(inputs, axis=-1)))
        medium = convolve(fine, 64, "down8", 2)
        coarse = convolve(medium, 64, "down4", 2)
        summary = jnp.concatenate([coarse.reshape(count, -1), jnp.log(sizes + 1e-3) / 2], axis=1)
        coarse += make_dense(64, "context")(nn.relu(make_dense(64, "summary")(summary)))[
            :, None, None
        ]
        coarse += convolve(coarse, 64, "mix4")
        medium += convolve(medium + _repeat_cells(coarse), 64, "mix8")
        fine += convolve(fine + _repeat_cells(make_dense(32, "up16")(medium)), 32, "mix16")
        coarse_logits = make_predictor(1, PREDICTOR_NAMES[0])(fine)

        probabilities = nn.sigmoid(coarse_logits) * positions[..., :1]
        x = convolve(jnp.concatenate([fine, attend(probabilities)], axis=-1), 32, "refine16")
        # Each cell predicts four finer ones.
        x = make_dense(4 * 8, "up32")(x).reshape(count, side, side, 2, 2, -1)
        x = x.swapaxes(2, 3).reshape(count, _GRID_SIDE, _GRID_SIDE, -1)
        x = jnp.concatenate([x, details], axis=-1)[:, 2:-2, 2:-2]
        x = convolve(convolve(x, 16, "mix32"), 16, "refine32")[:, 2:-2, 2:-2]
        coarse_logits = _crop_context(coarse_logits[..., 0])
        logits = make_predictor(1, PREDICTOR_NAMES[1])(x) + _repeat_cells(coarse_logits[..., None])
        return coarse_logits, logits[..., 0]
