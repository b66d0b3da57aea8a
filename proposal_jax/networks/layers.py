"""Layers that take one padded image's features, and return what the unpadded image would give."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from proposal_jax.ops.platform import PRECISION, convolve_depthwise, sum_padded_grid


def make_conv(
    out_channels: int, kernel_size: int, name: str, stride: int = 1, dilation: int = 1
) -> nn.Conv:
    """Returns a square convolution with symmetric zero padding, as in PyTorch."""
    return nn.Conv(
        out_channels,
        (kernel_size, kernel_size),
        strides=stride,
        padding=dilation * (kernel_size // 2),
        kernel_dilation=dilation,
        kernel_init=nn.initializers.he_normal(),
        precision=PRECISION,
        name=name,
    )


def make_dense(out_channels: int, name: str) -> nn.Dense:
    """Returns a fully connected layer over the last axis."""
    return nn.Dense(out_channels, precision=PRECISION, name=name)


def make_predictor(out_channels: int, name: str) -> nn.Dense:
    """Returns a fully connected output layer, initialized to zero."""
    return nn.Dense(out_channels, precision=PRECISION, kernel_init=nn.initializers.zeros, name=name)


class DepthwiseConv(nn.Module):
    """A depthwise convolution with symmetric zero padding."""

    kernel_size: int
    stride: int = 1

    @nn.compact
    def __call__(self, features: Float[Array, "h w c"]) -> Float[Array, "y x c"]:
        channels = features.shape[2]
        shape = self.kernel_size, self.kernel_size, 1, channels
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        return convolve_depthwise(features, kernel, self.stride) + bias[None, None]


def mask_padding(
    features: Float[Array, "h w c"], size: Int[Array, "2"], stride: int
) -> Float[Array, "h w c"]:
    """Zeroes the features outside an image of `size` pixels, for the next convolution."""
    row_mask, column_mask = (
        stride * jnp.arange(length) < size[axis] for axis, length in enumerate(features.shape[:2])
    )
    return jnp.where(row_mask[:, None, None] & column_mask[None, :, None], features, 0)


def masked_global_average_pool(
    features: Float[Array, "h w c"], size: Int[Array, "2"], stride: int
) -> Float[Array, "1 1 c"]:
    """Returns the mean of every channel over the image, excluding the padding."""
    position_count = jnp.prod(-(-size // stride)).astype(jnp.float32)
    total = sum_padded_grid(mask_padding(features, size, stride))
    return total[None, None] / position_count


def upsample_2x(features: Float[Array, "h w c"]) -> Float[Array, "2*h 2*w c"]:
    """Inserts the mean between adjacent positions, with zeros after the last row and column."""
    height, width, channels = features.shape
    x = jnp.pad(features, ((0, 1), (0, 1), (0, 0)))
    x = jnp.stack([x[:, :-1], (x[:, :-1] + x[:, 1:]) / 2], axis=2)
    x = jnp.stack([x[:-1], (x[:-1] + x[1:]) / 2], axis=1)
    return x.reshape(2 * height, 2 * width, channels)


def upsample_bilinear(
    values: Float[Array, "h w"], size: Int[Array, "2"], stride: int, center_offset: float
) -> Float[Array, "y x"]:
    """Upsamples to pixels, where position i is centered on pixel `center_offset + stride * i`."""
    if stride == 1:
        return values

    def compute_weights(axis: int) -> Array:
        length = values.shape[axis]
        last_index = ((size[axis] - 1) // stride).astype(jnp.float32)
        source = (jnp.arange(stride * length, dtype=jnp.float32) - center_offset) / stride
        source = jnp.clip(source, 0, last_index)
        distance = source[:, None] - jnp.arange(length, dtype=jnp.float32)[None]
        return jnp.maximum(1 - jnp.abs(distance), 0)

    upsampled_rows = jnp.matmul(values, compute_weights(1).T, precision=PRECISION)
    return jnp.matmul(compute_weights(0), upsampled_rows, precision=PRECISION)
