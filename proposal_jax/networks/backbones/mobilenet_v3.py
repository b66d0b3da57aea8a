"""The convolutional stages of MobileNetV3-Large."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array

from proposal_jax.networks.backbones.base import Backbone, FeatureMaps, HiddenLayer, OutputSpec
from proposal_jax.networks.layers import (
    DepthwiseConv,
    make_conv,
    mask_padding,
    masked_global_average_pool,
)


class _Block(NamedTuple):
    """An inverted residual: expansion, depthwise convolution, squeeze-excitation, projection."""

    kernel_size: int
    expanded_channels: int
    out_channels: int
    se_channels: int = 0  # 0 omits squeeze-excitation


# The output stride, the activation function and the blocks of every group.
_BLOCK_GROUPS = (
    (2, nn.relu, [_Block(3, 16, 16)]),
    (4, nn.relu, [_Block(3, 64, 24), _Block(3, 72, 24)]),
    (8, nn.relu, [_Block(5, 72, 40, 24), *[_Block(5, 120, 40, 32)] * 2]),
    (16, nn.hard_swish, [_Block(3, 240, 80), _Block(3, 200, 80), *[_Block(3, 184, 80)] * 2]),
    (16, nn.hard_swish, [_Block(3, 480, 112, 120), _Block(3, 672, 112, 168)]),
    (32, nn.hard_swish, [_Block(5, 672, 160, 168), *[_Block(5, 960, 160, 240)] * 2]),
)


class MobileNetV3(Backbone):
    """Outputs the last block at every stride."""

    output_specs = (
        OutputSpec(2, 16, activation_std=8),
        OutputSpec(4, 24, activation_std=8),
        OutputSpec(
            8, 40, activation_std=8, hidden_layers=(HiddenLayer("blocks.3.0.conv_pw", 240),)
        ),
        OutputSpec(
            16,
            112,
            activation_std=8,
            hidden_layers=(
                HiddenLayer("blocks.4.1.conv_dw", 672),
                HiddenLayer("blocks.5.0.conv_pw", 672),
            ),
        ),
        OutputSpec(
            32, 160, activation_std=8, hidden_layers=(HiddenLayer("blocks.5.2.conv_dw", 960),)
        ),
    )

    @nn.compact
    def extract_features(self, x: Array, size: Array) -> FeatureMaps:
        input_stride = 2
        x = mask_padding(nn.hard_swish(make_conv(16, 3, "conv_stem", 2)(x)), size, input_stride)
        outputs = {}
        for group_index, (stride, activate, blocks) in enumerate(_BLOCK_GROUPS):
            has_expansion = group_index > 0
            for block_index, block in enumerate(blocks):
                prefix = f"blocks.{group_index}.{block_index}."
                y = x
                if has_expansion:
                    y = activate(make_conv(block.expanded_channels, 1, prefix + "conv_pw")(y))
                depthwise = DepthwiseConv(
                    block.kernel_size, stride // input_stride, name=prefix + "conv_dw"
                )
                y = activate(depthwise(mask_padding(y, size, input_stride)))
                if block.se_channels:
                    gate = masked_global_average_pool(y, size, stride)
                    gate = nn.relu(make_conv(block.se_channels, 1, prefix + "se.conv_reduce")(gate))
                    gate = make_conv(block.expanded_channels, 1, prefix + "se.conv_expand")(gate)
                    y *= nn.hard_sigmoid(gate)
                projection_name = prefix + ("conv_pwl" if has_expansion else "conv_pw")
                y = make_conv(block.out_channels, 1, projection_name)(y)
                x = y + x if y.shape == x.shape else y
                input_stride = stride
            outputs[stride] = mask_padding(x, size, stride)
        return list(outputs.values())

    @staticmethod
    def get_norm_name(layer_name: str) -> str | None:
        block_name, _, conv_name = layer_name.rpartition(".")
        irregular_blocks = {"": ["conv_stem"], "blocks.0.0": ["conv_dw", "conv_pw"]}
        conv_names = irregular_blocks.get(block_name, ["conv_pw", "conv_dw", "conv_pwl"])
        if conv_name not in conv_names:
            return None
        return layer_name.replace(conv_name, f"bn{conv_names.index(conv_name) + 1}")

    @staticmethod
    def activate_hidden_layer(x: Array) -> Array:
        return nn.hard_swish(x)
