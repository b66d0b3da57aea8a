"""The settings of contour and symmetry scored proposals, and the paper's values."""

import dataclasses
from typing import Literal

from proposal_jax.core.settings import inference_field
from proposal_jax.methods.sas.settings import SearchSettings


@dataclasses.dataclass(frozen=True)
class ContourSymmetrySettings(SearchSettings):
    """The search settings, and those of the edge score."""

    network: str = inference_field(
        "vgg16", "The contour and symmetry network: light, vgg16, or a trained network's directory."
    )
    sharpen: bool = inference_field(
        False, "Emphasize strong contours, by mapping each strength c to 2 c ** 1.4."
    )
    edge_groups: int = inference_field(
        1024, "The maximum number of contour groups. Symmetry gets half as many.", (32, 1536)
    )
    path_length: int = inference_field(
        8, "The maximum number of links in a chain of groups that leaves a box.", (0, 64)
    )
    kappa: float = inference_field(
        1.5, "kappa: the exponent of width plus height that divides a score.", (0, 4)
    )
    hollow: bool = inference_field(
        True, "Subtract the edges in the center of a box, as in EdgeBoxes."
    )
    combination: Literal["sigmoids", "product"] = inference_field(
        "sigmoids", "Multiply the two scores' sigmoids (Eq. 12), or the scores themselves."
    )
    symmetry_weight: float = inference_field(
        1.0, "The exponent of the symmetry term; 0 disables it.", (0, 100)
    )
    region_weight: float = inference_field(
        0.0,
        "The exponent of a third term: the contour-weighted vote of overlapping regions.",
        (0, 100),
    )
    windows: int = inference_field(0, "Sliding windows to add to the regions.", (0, 100_000))
    nudges: int = inference_field(
        0, "Rounds of coordinate ascent on each sliding window's sides.", (0, 8)
    )


PAPER_SETTINGS = ContourSymmetrySettings(
    search="quality", sequential=True, tighten=True, nms_threshold=0.75
)

# Tuned on VOC2007 val.
TUNED_SETTINGS = ContourSymmetrySettings(
    search="contours",
    adaptive=False,
    nms_threshold=0.9,
    nms_penalty=7,
    network="light",
    sharpen=True,
    edge_groups=512,
    path_length=4,
    hollow=False,
    combination="product",
    symmetry_weight=1.0,
    region_weight=0.75,
    windows=6000,
    nudges=3,
)
