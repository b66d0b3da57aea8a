"""The convolutional stages of VGG-16."""

import flax.linen as nn
from jaxtyping import Array

from proposal_jax.networks.backbones.base import Backbone, FeatureMaps, OutputSpec
from proposal_jax.networks.layers import make_conv, mask_padding

_STAGE_LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))


class Vgg16(Backbone):
    """Outputs the last convolution of every stage. Pooling keeps an odd last row or column."""

    output_specs = (
        OutputSpec(1, 64, activation_std=2, center_offset=0),
        OutputSpec(2, 128, activation_std=3, center_offset=0.5),
        OutputSpec(4, 256, activation_std=12, center_offset=1.5),
        OutputSpec(8, 512, activation_std=8, center_offset=3.5),
        OutputSpec(16, 512, activation_std=4, center_offset=7.5),
    )

    @nn.compact
    def extract_features(self, x: Array, size: Array) -> FeatureMaps:
        outputs: FeatureMaps = []
        for spec, layer_indices in zip(self.output_specs, _STAGE_LAYER_INDICES, strict=True):
            if outputs:
                x = nn.max_pool(x, (2, 2), (2, 2))
            for index in layer_indices:
                x = make_conv(spec.channels, 3, f"features.{index}")(x)
                x = mask_padding(nn.relu(x), size, spec.stride)
            outputs.append(x)
        return outputs
