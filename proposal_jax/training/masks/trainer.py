"""Trains the mask head on a frozen backbone."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from proposal_jax.core.params import Params
from proposal_jax.core.settings import settings_field, validate_settings
from proposal_jax.data.segmentation import SegmentationExample
from proposal_jax.methods.masks import model
from proposal_jax.methods.masks.layers import PREDICTOR_NAMES
from proposal_jax.methods.refined.fpn import extract_backbone_features
from proposal_jax.networks.backbones.base import FeatureMaps
from proposal_jax.networks.backbones.registry import build_backbone
from proposal_jax.ops.platform import assume_platform, map_batch
from proposal_jax.training.loop import RunConfig, TrainState, run_training_loop
from proposal_jax.training.masks.augmentation import compose_image, sample_targets
from proposal_jax.training.optimizer import build_optimizer
from proposal_jax.training.steps import make_train_step
from proposal_jax.utils.files import compute_checksum
from proposal_jax.utils.progress import Progress, Report, no_progress, no_report

_STORED_BOX_COUNT = 24  # per cached image
_STEP_BOX_COUNT = 8  # of those, in one step
_SAVE_EVERY = 250


@dataclasses.dataclass(frozen=True)
class MaskTrainingSettings:
    """The mask head's training recipe."""

    steps: int = settings_field(2500, "The number of training steps.", bounds=(1, 10**7))
    step_images: int = settings_field(6, "The batch size, in images.", bounds=(1, 1024))
    learning_rate: float = settings_field(0.005, "The peak learning rate.", bounds=(1e-7, 1))
    reuse: int = settings_field(
        3, "The training steps that use an image's cached backbone features.", bounds=(1, 16)
    )
    segment_fraction: float = settings_field(
        0.25, "The fraction of crops that come from segments, not instances.", bounds=(0, 1)
    )

    def __post_init__(self) -> None:
        validate_settings(self)


class _Examples(NamedTuple):
    feature_maps: FeatureMaps
    image: jax.Array
    boxes: jax.Array
    masks: jax.Array


@jax.jit
def _build_example(
    params: Params, image: jax.Array, boxes: jax.Array, masks: jax.Array
) -> _Examples:
    feature_maps = extract_backbone_features(build_backbone(model.MASK_BACKBONE), params, image)
    return jax.tree.map(lambda leaf: leaf[None], _Examples(feature_maps, image, boxes, masks))


def compute_mask_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the mean over `[N, M, M]` masks of the cross-entropy plus 1 minus the soft IoU."""
    probabilities = jax.nn.sigmoid(logits)
    intersection = (probabilities * targets).sum(axis=(1, 2))
    union = (probabilities + targets).sum(axis=(1, 2)) - intersection
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, targets).mean()
    return cross_entropy + (1 - intersection / (union + 1)).mean()


@jax.jit
@jax.value_and_grad
def _compute_loss_and_gradients(
    params: Params, examples: _Examples, indices: jax.Array, key: jax.Array
) -> jax.Array:
    def compute_loss(example: _Examples, index: jax.Array) -> jax.Array:
        start = jax.random.randint(jax.random.fold_in(key, index), (), 0, _STORED_BOX_COUNT)
        rows = (start + jnp.arange(_STEP_BOX_COUNT)) % _STORED_BOX_COUNT
        features = model.apply_neck(params, example.feature_maps, example.image)
        coarse_logits, logits = model.apply_decoder(params, features, example.boxes[rows])
        masks = example.masks[rows]
        side = coarse_logits.shape[1]
        coarse_masks = masks.reshape(-1, side, 2, side, 2).mean(axis=(2, 4))
        return compute_mask_loss(logits, masks) + compute_mask_loss(coarse_logits, coarse_masks) / 2

    with assume_platform():
        return map_batch(compute_loss, examples, indices).sum()


def train_mask_head(
    instances: Sequence[SegmentationExample],
    segments: Sequence[SegmentationExample],
    settings: MaskTrainingSettings,
    backbone_params: Params,
    key: jax.Array,
    checkpoint_directory: Path,
    progress: Progress = no_progress,
    report: Report = no_report,
) -> Params:
    """Returns the parameters of the neck and the decoder. The same call resumes a stopped run."""
    seed = jax.random.key_data(key).tolist()
    init_key, sampling_key = jax.random.split(key)
    backbone_params = jax.device_put(backbone_params)

    def make_example(index: int) -> _Examples:
        rng = np.random.default_rng([*seed, index])

        def pick_example() -> SegmentationExample:
            dataset = segments if rng.random() < settings.segment_fraction else instances
            return dataset[int(rng.integers(len(dataset)))]

        while True:  # pasted shapes guarantee an object eventually
            image, labels = compose_image(pick_example, rng)
            if targets := sample_targets(labels, _STORED_BOX_COUNT, rng):
                return _build_example(backbone_params, image, *targets)

    predictor_paths = {(model.DECODER_KEY, name) for name in PREDICTOR_NAMES}
    optimizer = build_optimizer(settings.learning_rate, settings.steps, predictor_paths)
    train_step, sharding = make_train_step(
        functools.partial(_compute_loss_and_gradients, key=sampling_key),
        make_example,
        optimizer,
        settings.step_images,
        settings.reuse,
    )
    checksum = compute_checksum(example.labels.tobytes() for example in (*instances, *segments))
    run_config = RunConfig(
        model.MASK_FAMILY, dataclasses.asdict(settings) | {"seed": seed, "input_checksum": checksum}
    )
    params = jax.jit(model.init_head_params)(init_key)
    state = jax.device_put(TrainState(params, jax.jit(optimizer.init)(params)), sharding)
    state = run_training_loop(
        train_step,
        state,
        settings.steps,
        checkpoint_directory,
        run_config,
        _SAVE_EVERY,
        progress,
        report,
    )
    return jax.device_get(state.params)
