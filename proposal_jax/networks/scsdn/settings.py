"""The architecture and the training settings of a network."""

import dataclasses
from typing import Literal

from proposal_jax.core.settings import settings_field, validate_settings
from proposal_jax.errors import InputError
from proposal_jax.networks.backbones.registry import BACKBONES

BRANCHES = ("contour", "symmetry")

# The values of `trunk` that are not a backbone's name, with their backbones.
_NAMED_ARCHITECTURES = {"light": "mobilenet_v3"}


def get_backbone_name(architecture_name: str) -> str:
    """Returns the key in `BACKBONES` for a value of the setting `trunk`."""
    return _NAMED_ARCHITECTURES.get(architecture_name, architecture_name)


@dataclasses.dataclass(frozen=True)
class ScsdnSettings:
    """The defaults trained the shipped light network."""

    trunk: str = settings_field(
        "light", f"The backbone: {', '.join(BACKBONES)}, or light, which uses mobilenet_v3."
    )
    frozen: bool = settings_field(True, "Keep the backbone's ImageNet weights.")
    turns: tuple[int, ...] = settings_field(
        (6000, 3000), "The step counts of alternating phases: contour, symmetry, contour, ..."
    )
    optimiser: Literal["adamw", "sgd"] = settings_field(
        "adamw", "adamw, with warm-up and cosine decay, or sgd, constant with momentum 0.9."
    )
    contour_rate: float = settings_field(
        0.02, "The contour branch's learning rate.", bounds=(0, 1e9)
    )
    symmetry_rate: float = settings_field(
        0.02, "The symmetry branch's learning rate.", bounds=(0, 1e9)
    )
    weight_decay: float = settings_field(
        0.05, "Decoupled weight decay for adamw, or the L2 coefficient for sgd.", bounds=(0, 10)
    )
    positive_weight: float = settings_field(
        0.2,
        "Scales the loss of positive pixels after class balancing. Lower gives sharper maps.",
        bounds=(0.001, 10),
    )
    side_weight: float = settings_field(0.2, "Scales the loss of side outputs.", bounds=(0, 10))
    batch_size: int = settings_field(4, "Crops per step, over all devices.", bounds=(1, 4096))
    crop: int = settings_field(224, "The crop size in pixels, a multiple of 32.", bounds=(32, 1024))
    consensus: bool = settings_field(
        False, "Label a pixel by the annotators' majority, instead of their fraction of votes."
    )
    contours_on_val: bool = settings_field(
        True, "Also train contours on BSDS500 val. Requires frozen."
    )
    reuse: int = settings_field(
        3, "Steps per cached batch of backbone features. Above 1 requires frozen.", bounds=(1, 99)
    )
    pool: int = settings_field(32, "The number of cached batches.", bounds=(1, 10_000))

    def __post_init__(self) -> None:
        validate_settings(self)
        if get_backbone_name(self.trunk) not in BACKBONES:
            names = ", ".join([*_NAMED_ARCHITECTURES, *BACKBONES])
            raise InputError(f"trunk must be one of {names}, not {self.trunk!r}")
        if self.crop % 32:
            raise InputError(f"crop must be a multiple of 32, not {self.crop}")
        if not sum(self.turns) or min(self.turns) < 0:
            raise InputError(
                f"turns must be non-negative step counts with a positive sum, not {self.turns}"
            )
        if not self.frozen and self.contours_on_val:
            raise InputError(
                "contours_on_val must be false if frozen is false: the backbone would train on "
                "BSDS500 val, which holds SYMMAX300's test images"
            )
        if not self.frozen and self.reuse > 1:
            raise InputError(f"reuse must be 1 if frozen is false, not {self.reuse}")


SCSDN_PRESETS = {
    "light": ScsdnSettings(),
    "vgg16": ScsdnSettings(trunk="vgg16", turns=(2000, 800), side_weight=0.05, reuse=8, pool=16),
    "paper": ScsdnSettings(
        trunk="vgg16",
        frozen=False,
        turns=(10_000, 8000, 6000, 4000, 2000, 1000, 1000),
        optimiser="sgd",
        contour_rate=1e-6,
        symmetry_rate=1e-8,
        weight_decay=0.002,
        positive_weight=1,
        side_weight=1,
        batch_size=1,
        crop=416,
        consensus=True,
        contours_on_val=False,
        reuse=1,
        pool=1,
    ),
}
