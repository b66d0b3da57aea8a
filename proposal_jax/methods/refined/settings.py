"""The settings of `refined`, which extend those of its cascade."""

import dataclasses

from proposal_jax.core.settings import inference_field, settings_field
from proposal_jax.errors import InputError
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.networks.backbones.registry import BACKBONES


@dataclasses.dataclass(frozen=True)
class RefinedSettings(CascadeSettings):
    """The architecture, inference and training settings of all three stages.

    Raises:
        InputError: if a setting has the wrong type or is out of range.
    """

    input_side: int = inference_field(
        384, "The side of the backbone's square input; a multiple of 32.", (64, 1024)
    )
    cascade_boxes: int = inference_field(
        128, "The number of cascade windows in the first regression pass.", (0, 5000)
    )
    cell_boxes: int = inference_field(
        384, "The number of dense predictions in the first regression pass.", (1, 5000)
    )
    passes: int = inference_field(
        2, "The number of box regression passes. Half of the boxes go on to the next.", (1, 6)
    )
    variants: int = inference_field(
        768, "Extra candidates: the best boxes, jittered by their predicted error.", (0, 20_000)
    )
    nms_threshold: float = inference_field(
        0.96, "Suppress a box whose IoU with a higher-scoring box exceeds this.", (0, 1)
    )
    nms_penalty: float = inference_field(
        0.8, "The strength of the Soft-NMS score penalty below that threshold.", (0, 100)
    )
    epochs: float = settings_field(11.0, "The head's training epochs.", bounds=(0.001, 10_000))
    step_images: int = settings_field(12, "The head's batch size.", bounds=(1, 1024))
    learning_rate: float = settings_field(
        0.0025, "The head's peak learning rate.", bounds=(1e-7, 1)
    )
    reuse: int = settings_field(
        3, "The training steps that use an image's cached backbone features.", bounds=(1, 16)
    )
    unlabelled_weight: float = settings_field(
        0.2,
        "The loss weight of a predicted box that overlaps no ground truth; 1 is full background.",
        bounds=(0, 1),
    )
    backbone: str = settings_field(
        "mobilenet_v3", f"The frozen ImageNet backbone: {', '.join(BACKBONES)}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input_side % 32:
            raise InputError(f"input_side must be a multiple of 32, not {self.input_side}")
        if self.backbone not in BACKBONES:
            raise InputError(
                f"backbone must be one of {', '.join(BACKBONES)}, not {self.backbone!r}"
            )
