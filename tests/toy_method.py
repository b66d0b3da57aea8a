"""A minimal trainable method: it proposes the first ground-truth boxes of its training set."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import proposal_jax as pj
from proposal_jax.core.params import validate_shapes
from proposal_jax.core.settings import settings_field, validate_settings


@dataclasses.dataclass(frozen=True)
class ToySettings:
    box_count: int = settings_field(3, "The number of boxes to memorize.", bounds=(1, 100))

    def __post_init__(self):
        validate_settings(self)


class ToyFeatures(NamedTuple):
    image: jax.Array
    size: jax.Array
    boxes: jax.Array


def extract_features(params, image, size):
    return ToyFeatures(image, size, params)


def generate_candidates(features):
    return features.boxes, jnp.ones(len(features.boxes), bool)


def score_boxes(features, boxes):
    return -jnp.arange(len(boxes))


def build_toy_model(settings, context):
    validate_shapes(context.arrays, {"boxes": (settings.box_count, 4)})
    return pj.Model(
        jnp.asarray(context.arrays["boxes"]),
        extract_features,
        generate_candidates,
        score_boxes,
        settings=settings,
        trained_on=context.trained_on,
    )


def train_toy_model(job):
    """Fine-tuning averages the new boxes with the initial ones."""
    boxes = np.concatenate([image.boxes for image in job.dataset])[: job.settings.box_count]
    if job.initial_arrays is not None:
        boxes = (boxes + job.initial_arrays["boxes"]) / 2
    return {"boxes": boxes.astype(np.float32)}
