"""What `train` gives a method's train function."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from proposal_jax.core.params import Params
from proposal_jax.data.annotations import Annotation
from proposal_jax.utils.progress import Progress, Report, no_report


class TrainingJob[Settings](NamedTuple):
    """The inputs of one training run, whose result is the model's arrays by name.

    Attributes:
        initial_arrays: the arrays of the model to fine-tune, or None to train from scratch.
        load_backbone: returns the pretrained parameters of the backbone with this name.
        checkpoint_directory: for intermediate checkpoints. `train` deletes it after saving.
        working_size: the long side of the images, which are tiled above 500.
        min_step_count: raises a network's number of steps, for a small data set.
    """

    dataset: Sequence[Annotation]
    settings: Settings
    key: jax.Array
    initial_arrays: Mapping[str, np.ndarray] | None
    load_backbone: Callable[[str], Params]
    checkpoint_directory: Path
    progress: Progress
    report: Report = no_report
    working_size: int | None = None
    min_step_count: int = 0
