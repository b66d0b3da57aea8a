"""The table of backbones. It does not import Flax, so that settings can validate a name."""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from proposal_jax.networks.backbones.base import Backbone


class PretrainedWeights(NamedTuple):
    """A `model.safetensors` file on the Hugging Face hub.

    Attributes:
        repository: "owner/name".
        revision: a commit hash, since a branch can move to other weights.
        megabytes: the file size, for the error after a failed download.
        crc32: the checksum of the tensors that the backbone uses, since a trained head fits only
            those. In a new row, set it to 0 and copy the actual value from the resulting error.
    """

    repository: str
    revision: str
    megabytes: int
    crc32: int


class BackboneSpec(NamedTuple):
    """One backbone.

    Attributes:
        module: its `Backbone` subclass as "module:class", which is imported on first use.
        weights: its ImageNet weights.
    """

    module: str
    weights: PretrainedWeights


BACKBONES = {
    "mobilenet_v3": BackboneSpec(
        "proposal_jax.networks.backbones.mobilenet_v3:MobileNetV3",
        PretrainedWeights(
            repository="timm/mobilenetv3_large_100.ra_in1k",
            revision="96f46a1c52932f27492dff66c72378eb99b443a7",
            megabytes=22,
            crc32=0x803FEBBC,
        ),
    ),
    "vgg16": BackboneSpec(
        "proposal_jax.networks.backbones.vgg16:Vgg16",
        PretrainedWeights(
            repository="timm/vgg16.tv_in1k",
            revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
            megabytes=553,
            crc32=0x97D2075A,
        ),
    ),
}


def build_backbone(name: str) -> "Backbone":
    """Returns the Flax module of the backbone with this `name`."""
    return pkgutil.resolve_name(BACKBONES[name].module)()
