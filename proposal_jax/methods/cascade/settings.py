"""The cascade's settings, and the paper's values."""

import dataclasses
from typing import Literal

from proposal_jax.core.settings import settings_field, validate_settings
from proposal_jax.errors import InputError

REFERENCE_SIDE = 500
"""Window sides are in pixels of an image this large, as VOC's are."""

ARCHITECTURE_FIELDS = "eta", "min_side", "stretch", "staggered", "colour", "filter_size", "margin"
"""The settings that determine the shape and the meaning of the filters."""

Solver = Literal["l1", "l2", "l1_ranking", "l2_ranking"]


@dataclasses.dataclass(frozen=True)
class CascadeSettings:
    """A cascade's architecture and training. A field's help gives the paper's symbol, if any."""

    eta: float = settings_field(
        0.65, "eta: the ratio of one window side to the next.", bounds=(0.1, 0.85)
    )
    min_side: float = settings_field(
        25.0, "The minimum window side, in pixels of a 500-pixel image.", bounds=(4, 250)
    )
    stretch: bool = settings_field(
        True, "Size windows as fractions of the image's sides, not in pixels."
    )
    staggered: bool = settings_field(
        True, "Keep alternate window sizes, in a checkerboard pattern. Requires stretch."
    )
    colour: bool = settings_field(
        True, "Use two oriented color gradients instead of the paper's grayscale magnitude."
    )
    resolution: int = settings_field(
        128,
        "The side of the square image that every scale is resampled from.",
        requires_training=False,
        bounds=(32, 1024),
    )
    filter_size: int = settings_field(
        6, "W and H: the cells along a window's side.", bounds=(2, 16)
    )
    margin: int = settings_field(
        1, "Context cells on each side of a window that its filter covers.", bounds=(0, 4)
    )
    nms_radius: float = settings_field(
        0.3,
        "gamma / 2: the NMS radius among windows of one size, in window sides.",
        requires_training=False,
        bounds=(0, 0.95),
    )
    nms_rounds: int | None = settings_field(
        3,
        "Parallel rounds of greedy NMS; none runs it to convergence.",
        requires_training=False,
        bounds=(1, 1000),
    )
    windows_per_size: int | None = settings_field(
        150,
        "d1: the maximum candidates per size; none is 150 up to 36 sizes, else 50.",
        requires_training=False,
        bounds=(1, 5000),
    )
    segments: Literal[1, 2, 4] = settings_field(
        1, "R: the number of filter segments that stage II weights separately."
    )
    overlap: float | None = settings_field(
        0.5, "The minimum IoU of a positive window; none means eta.", bounds=(0.1, 0.95)
    )
    classes: tuple[str, ...] = settings_field(
        (), "Train on only these classes, separated by commas."
    )
    stage1_solver: Solver = settings_field(
        "l2", "Stage I's norm, and whether it has ranking constraints."
    )
    stage2_solver: Solver = settings_field(
        "l2", "Stage II's norm, and whether it has ranking constraints."
    )
    stage1_cost: float = settings_field(
        0.02, "C in stage I, for features in 0..1.", bounds=(1e-6, 1e6)
    )
    stage2_cost: float = settings_field(10.0, "C in stage II.", bounds=(1e-6, 1e6))
    positives: int = settings_field(
        8000, "The maximum number of positives per filter.", bounds=(1, 100_000)
    )
    negatives: int = settings_field(
        12_000, "The maximum number of negatives per filter.", bounds=(1, 100_000)
    )
    min_positives: int = settings_field(
        10, "Sizes with fewer positives are disabled.", bounds=(1, 100_000)
    )
    shared_negatives: bool = settings_field(
        False, "Sample one set of negatives across all sizes, instead of one per size."
    )
    mirror: bool = settings_field(True, "Train stage I on horizontally flipped images too.")
    balance_objects: bool = settings_field(
        True, "Weight objects equally in stage II, however many windows match them."
    )

    def __post_init__(self) -> None:
        validate_settings(self)
        if self.staggered and not self.stretch:
            raise InputError("staggered is true but stretch is false; set staggered to false too")

    @property
    def positive_iou(self) -> float:
        """The minimum IoU of a positive window."""
        return self.eta if self.overlap is None else self.overlap


CASCADE_PAPER_SETTINGS = CascadeSettings(
    eta=0.5,
    min_side=10,
    stretch=False,
    staggered=False,
    colour=False,
    resolution=512,
    filter_size=8,
    margin=0,
    nms_rounds=None,
    windows_per_size=None,
    overlap=None,
    stage1_solver="l1",
    stage2_solver="l1",
    stage1_cost=10,
    negatives=20_000,
    shared_negatives=True,
    mirror=False,
    balance_objects=False,
)
