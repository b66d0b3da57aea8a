"""Scores, regresses and sorts boxes that came from elsewhere."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from proposal_jax.core.model import Model, validate_scores
from proposal_jax.core.proposals import BoxesLike, Proposals, convert_to_boxes
from proposal_jax.data.images import ImageLike
from proposal_jax.errors import InputError
from proposal_jax.inference import tiling
from proposal_jax.inference.runner import PaddedBatch, pad_views
from proposal_jax.registry import DEFAULT_METHOD, Method, load

_CHUNK_SIZE = 1024


def rank(image: ImageLike, boxes: BoxesLike, method: Method = DEFAULT_METHOD) -> Proposals:
    """Scores given boxes with a method's scorer.

    Args:
        image: a path, a PIL image, or an RGB array.
        boxes: `[N, 4]`, as `(x0, y0, x1, y1)` in the image's pixels; or `Proposals`.
        method: a method's name, a trained model's directory, or a model.

    Returns:
        All of the boxes, unchanged, in descending score.

    Raises:
        InputError: if the image, the boxes or the method is invalid.
    """
    return _sort_by_score(_score_boxes(image, convert_to_boxes(boxes), load(method), regress=False))


def refine(
    image: ImageLike, boxes: BoxesLike, method: Method = "refined", *, sort: bool = True
) -> Proposals:
    """Regresses given boxes onto their objects, and scores the results.

    Args:
        image: a path, a PIL image, or an RGB array.
        boxes: `[N, 4]`, as `(x0, y0, x1, y1)` in the image's pixels; or `Proposals`.
        method: a method with a box regressor, such as `refined`; its directory; or a model.
        sort: whether to sort by descending score. Otherwise each box keeps its row.

    Returns:
        One box for each given box.

    Raises:
        InputError: if the image or the boxes are invalid, or the method has no box regressor.
    """
    boxes = convert_to_boxes(boxes)
    model = load(method)
    if model.box_regressor is None:
        raise InputError("method has no box regressor; use refined, or rank to score the boxes")
    proposals = _score_boxes(image, boxes, model, regress=True)
    return _sort_by_score(proposals) if sort else proposals


def _sort_by_score(proposals: Proposals) -> Proposals:
    return proposals[np.argsort(-proposals.scores, kind="stable")]


@jax.jit
def _extract_features(model: Model, batch: PaddedBatch) -> Any:
    return model.extract_features(model.params, *jax.tree.map(lambda array: array[0], batch))


@functools.partial(jax.jit, static_argnums=3)
def _score_chunk(model: Model, features: Any, boxes: Array, regress: bool) -> tuple[Array, Array]:
    if regress and model.box_regressor:
        boxes = model.box_regressor(features, boxes)
    return boxes, model.compute_scores(features, boxes)


def _score_boxes(
    image: ImageLike, boxes: Float[np.ndarray, "n 4"], model: Model, regress: bool
) -> Proposals:
    """Scores each box in the finest view that owns it. With `regress`, it updates `boxes`."""
    views = tiling.split_image(model, image)
    # Neither field affects scores, so neither should cause another compilation.
    model = model.replace(max_proposals=1, working_size=tiling.get_padded_side(model))
    result = Proposals(boxes, np.zeros(len(boxes), np.float32), views[0].image_size)
    for view, rows, chunks in tiling.chunk_boxes(views, boxes, _CHUNK_SIZE):
        features = _extract_features(
            model, pad_views(model, [tiling.add_superpixels(model, view)], 1)
        )
        outputs = [_score_chunk(model, features, chunk, regress) for chunk in chunks]
        local_boxes, scores = (
            np.concatenate(parts)[: len(rows)] for parts in zip(*outputs, strict=True)
        )
        validate_scores(scores)
        result.scores[rows] = scores
        if regress:
            result.boxes[rows] = view.to_image(local_boxes)
    return result
