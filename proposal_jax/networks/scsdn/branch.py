"""A branch maps a backbone's features to logits: buffer layers, side outputs and their fusion."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float, Int

from proposal_jax.networks.backbones.base import FeatureMaps, OutputSpec
from proposal_jax.networks.layers import make_conv, mask_padding, upsample_2x, upsample_bilinear

# Few pixels are positive. Without this prior, the buffers use their ReLUs for a constant offset.
_PRIOR_LOGIT = -3.0


class Buffer(NamedTuple):
    """A branch's layers on one feature map: a 1x1 convolution, then any residual 3x3 ones."""

    channels: int
    dilations: tuple[int, ...] = ()  # of the 3x3 convolutions


class BranchLogits(NamedTuple):
    """A branch's fused output and side outputs, at the size of the padded image."""

    fused: Float[Array, "h w"]
    side_outputs: list[Float[Array, "h w"]]


class Branch(nn.Module):
    """The contour or the symmetry branch.

    Attributes:
        input_specs: the backbone's `output_specs`.
        buffers: the buffers on the backbone's last `len(buffers)` feature maps, finest first.
        top_down: whether a buffer also receives the coarser one. In the paper it does not.
    """

    input_specs: tuple[OutputSpec, ...]
    buffers: tuple[Buffer, ...]
    top_down: bool

    @nn.compact
    def __call__(self, feature_maps: FeatureMaps, size: Int[Array, "2"]) -> BranchLogits:
        side_outputs: list[Array] = []
        coarser = None
        for level, buffer in enumerate(reversed(self.buffers), 1):
            spec = self.input_specs[-level]
            stride = spec.stride
            x = feature_maps[-level] / spec.activation_std
            x = make_conv(buffer.channels, 1, f"buffer{stride}")(x)
            if self.top_down and coarser is not None:
                context = make_conv(buffer.channels, 1, f"down{stride}")(coarser)
                x += upsample_2x(mask_padding(context, size, 2 * stride))
            x = nn.relu(x)
            for index, dilation in enumerate(buffer.dilations):
                conv = make_conv(buffer.channels, 3, f"mix{stride}_{index}", dilation=dilation)
                x += nn.relu(conv(mask_padding(x, size, stride)))
            logits = make_conv(1, 1, f"side{stride}")(x)[:, :, 0] + _PRIOR_LOGIT
            side_outputs.insert(0, upsample_bilinear(logits, size, stride, spec.center_offset))
            coarser = x
        output_count = len(side_outputs)
        weights = self.param("fusion", nn.initializers.constant(1 / output_count), (output_count,))
        bias = self.param("fusion_bias", nn.initializers.zeros, (1,))
        # On a CPU, stacking and reducing the side outputs would take a third of the network's time.
        fused = sum((weights[index] * output for index, output in enumerate(side_outputs)), bias[0])
        return BranchLogits(fused, side_outputs)
