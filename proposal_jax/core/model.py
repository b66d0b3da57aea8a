"""A method as four pure functions: features, candidates, a scorer and a selection."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from proposal_jax.core import stages
from proposal_jax.errors import InputError, validate_integer
from proposal_jax.forking import validate_process
from proposal_jax.ops.nms import PaddedProposals, SoftNms, select_top_k
from proposal_jax.ops.platform import map_batch
from proposal_jax.ops.resize import reduce_padded, reduce_padded_labels

MAX_PROPOSALS = 100_000
WORKING_SIZE = 500  # the long side that the methods and networks were designed for
_WORKING_SIZE_BOUNDS = 32, 16_384


class CandidateFilter(Protocol):
    """A pytree that says which of one image's candidates may be selected."""

    def contains(self, boxes: Float[Array, "n 4"]) -> Bool[Array, "n"]: ...


def static_field(**options: Any) -> Any:
    """Returns a dataclass field that `jit` treats as a constant."""
    return dataclasses.field(metadata={"static": True}, **options)


def validate_batch(images: Shaped[Array, "..."], sizes: Shaped[Array, "..."]) -> None:
    """Raises `InputError` unless these are padded uint8 images and their true sizes."""
    validate_process()
    if images.dtype != jnp.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise InputError(
            f"images must be uint8 [B, H, W, 3], not {images.dtype} {list(images.shape)}"
        )
    if sizes.shape != (len(images), 2) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise InputError(
            f"sizes must be integer [{len(images)}, 2], not {sizes.dtype} {list(sizes.shape)}"
        )


def validate_model_working_size(working_size: int | None) -> None:
    """Raises `InputError` unless `working_size` is None or within its bounds."""
    if working_size is not None:
        validate_integer("working_size", working_size, *_WORKING_SIZE_BOUNDS)


def validate_scores(scores: np.ndarray | Array) -> None:
    """Raises `InputError` if any of these concrete scores is NaN."""
    if np.isnan(np.asarray(scores)).any():
        raise InputError("the scorer returned NaN for a valid box; scores must be numbers or -inf")


def _validate_labels(labels: Array, image: Array) -> None:
    if labels.shape[-2:] != image.shape[:2] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(
            f"an image's labels must be integer {list(image.shape[:2])}, "
            f"not {labels.dtype} {list(labels.shape)}"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A proposal method. Each of its stages is a function of one image, which `replace` can swap.

    Attributes:
        params: a pytree of the learned arrays.
        features: `(params, image [H, W, 3], size [2]) -> features`, a pytree that includes the
            padded `image` and its true `size`.
        candidates: `(features) -> (boxes [N, 4], valid [N])`.
        scorer: `(features, boxes [N, 4]) -> scores [N]`, higher being better.
        select: `(PaddedProposals, count) -> PaddedProposals` of exactly `count` rows.
        settings: the method's frozen settings.
        trained_on: a description of the training data.
        max_proposals: the maximum number of boxes for an image.
        working_size: `propose` resizes an image to this long side, and past 500 also runs on tiles.
            With None it only reduces, to 500, and tiles long images.
        accepts_superpixels: whether `features` takes a label map as a fourth argument.
        segmenter: `(pixels) -> labels`, which `propose` runs on the host to get that map.
        box_regressor: `(features, boxes [N, 4]) -> boxes [N, 4]`, if the method supports `refine`.
        uses_size_buckets: whether `features` works at the padded resolution. Small images then get
            a compiled program of their own, and `apply` reduces large ones.
    """

    params: Any = dataclasses.field(repr=False)
    features: stages.FeatureExtractor = static_field(repr=False)
    candidates: stages.CandidateGenerator = static_field(repr=False)
    scorer: stages.BoxFunction = static_field(repr=False)
    select: stages.Selector = static_field(default=select_top_k, repr=False)
    settings: Any = static_field(default=None)
    trained_on: str = static_field(default="")
    max_proposals: int = static_field(default=1000)
    working_size: int | None = static_field(default=None)
    accepts_superpixels: bool = static_field(default=False, repr=False)
    segmenter: Callable[[np.ndarray], np.ndarray] | None = static_field(default=None, repr=False)
    box_regressor: stages.BoxFunction | None = static_field(default=None, repr=False)
    uses_size_buckets: bool = static_field(default=False, repr=False)

    def __post_init__(self) -> None:
        validate_integer("max_proposals", self.max_proposals, 1, MAX_PROPOSALS)
        validate_model_working_size(self.working_size)

    @property
    def supports_limit(self) -> bool:
        """Whether `apply` takes `limit`, so that one compiled program serves every box count."""
        return self.select is select_top_k or isinstance(self.select, SoftNms)

    def replace(self, **changes: Any) -> "Model":
        """Returns a copy with some fields changed.

        A Soft-NMS penalty suits only the score scale that it was tuned for. So a new `scorer` gets
        plain NMS, which keeps its ranking, unless `select` is given too.

        Args:
            **changes: new values, by field name.

        Raises:
            InputError: if `max_proposals` or `working_size` is out of range.
        """
        is_new_scorer = changes.get("scorer", self.scorer) != self.scorer
        if is_new_scorer and isinstance(self.select, SoftNms):
            changes.setdefault("select", dataclasses.replace(self.select, penalty=0))
        return dataclasses.replace(self, **changes)

    def replace_scorer(self, scorer: Callable[[Any, Any, Array], Array], params: Any) -> "Model":
        """Like `replace(scorer=)`, for a scorer with trainable parameters.

        Args:
            scorer: `(params, features, boxes [N, 4]) -> scores [N]`.
            params: a pytree of the scorer's arrays.

        Returns:
            A model whose `params` are `{"candidates": self.params, "scorer": params}`.
        """
        regressor = self.box_regressor
        return self.replace(
            params={"candidates": self.params, "scorer": params},
            features=stages.CombinedExtractor(
                stages.Extractor(self.features, self.accepts_superpixels),
                stages.Extractor(stages.forward_params, accepts_superpixels=False),
            ),
            candidates=stages.BranchStage(self.candidates, "candidates"),
            scorer=stages.ParametricScorer(scorer),
            box_regressor=regressor and stages.BranchStage(regressor, "candidates"),
        )

    def apply(
        self,
        params: Any,
        images: Shaped[Array, "..."],
        sizes: Shaped[Array, "..."],
        labels: Shaped[Array, "..."] | None = None,
        filters: CandidateFilter | None = None,
        limit: Int[Array, ""] | None = None,
    ) -> PaddedProposals:
        """Computes the proposals of a batch. It is pure, so it can go inside `jax.jit`.

        Args:
            params: usually `self.params`.
            images: uint8 `[B, H, W, 3]`, each image in the top left; the padding is never read.
            sizes: integer `[B, 2]`, each image's true (height, width).
            labels: integer `[B, H, W]` superpixels, numbered from 0 to below H * W.
            filters: which candidates may be selected, with a leading batch axis on every array.
            limit: replaces `max_proposals` if `supports_limit`, and may be traced.

        Returns:
            `max_proposals` rows for each image, valid ones first and in descending score. With
            `limit`, one unsorted row per candidate: the proposals are the first `limit` valid
            ones after a stable sort by descending score.

        Raises:
            InputError: if a shape or dtype is wrong, or outside `jit` if a score is NaN.
        """
        validate_batch(images, sizes)
        if limit is not None and not self.supports_limit:
            raise InputError("limit is given, but this model's select needs a static count")

        def propose_one(
            image: Array, size: Array, labels: Array | None, box_filter: CandidateFilter | None
        ) -> PaddedProposals:
            if self.uses_size_buckets and max(image.shape[:2]) > WORKING_SIZE:
                candidates = self._score_reduced_image(params, image, size, labels)
            else:
                candidates = self.score_candidates(params, image, size, labels)
            if box_filter is not None:
                is_allowed = box_filter.contains(candidates.boxes.astype(jnp.float32))
                candidates = candidates._replace(valid=candidates.valid & is_allowed)
            return self.select_proposals(candidates, limit)

        result = map_batch(propose_one, images, sizes.astype(jnp.int32), labels, filters)
        if not isinstance(result.scores, jax.core.Tracer):
            validate_scores(result.scores)
        return result

    def _score_reduced_image(
        self, params: Any, image: Array, size: Int[Array, "2"], labels: Array | None
    ) -> PaddedProposals:
        reduced, reduced_size = reduce_padded(image, size, WORKING_SIZE)
        if labels is not None:
            _validate_labels(labels, image)
            labels = jnp.vectorize(
                lambda plane: reduce_padded_labels(plane, size, reduced_size, WORKING_SIZE),
                signature="(h,w)->(y,x)",
            )(labels.astype(jnp.int32))
        candidates = self.score_candidates(params, reduced, reduced_size, labels)
        limits = jnp.tile(size[::-1], 2).astype(jnp.float32)[None]
        scale = limits / jnp.tile(reduced_size[::-1], 2).astype(jnp.float32)[None]
        return candidates._replace(boxes=jnp.minimum(candidates.boxes * scale, limits))

    def select_proposals(
        self, candidates: PaddedProposals, limit: Array | None = None
    ) -> PaddedProposals:
        """Runs `select`. Compiled code cannot raise, so one NaN score makes all of them NaN."""
        has_nan = (jnp.isnan(candidates.scores) & candidates.valid).any()
        if limit is None:
            result = self.select(candidates, self.max_proposals)
        elif isinstance(self.select, SoftNms):
            result = self.select.rescore(candidates, limit)
        else:
            result = candidates._replace(valid=candidates.valid & (candidates.scores > -jnp.inf))
            result = result._replace(scores=jnp.where(result.valid, result.scores, -jnp.inf))
        return result._replace(scores=jnp.where(has_nan, jnp.nan, result.scores))

    def score_candidates(
        self, params: Any, image: Array, size: Int[Array, "2"], labels: Array | None
    ) -> PaddedProposals:
        """Returns one image's candidates with their scores, before selection."""
        features = self.extract_features(params, image, size, labels)
        boxes, valid = self.candidates(features)
        return PaddedProposals(boxes, self.compute_scores(features, boxes), valid)

    def extract_features(
        self, params: Any, image: Array, size: Int[Array, "2"], labels: Array | None
    ) -> Any:
        """Runs `features` on one image, with the caller's superpixels if there are any."""
        if labels is None:
            return self.features(params, image, size)
        if not self.accepts_superpixels:
            raise InputError("this method uses no superpixels, so it takes no labels")
        _validate_labels(labels, image)
        return self.features(params, image, size, labels.astype(jnp.int32))

    def compute_scores(self, features: Any, boxes: Float[Array, "n 4"]) -> Float[Array, "n"]:
        """Runs `scorer`, and validates the shape of its result."""
        scores = self.scorer(features, boxes)
        if scores.shape != boxes.shape[:1]:
            raise InputError(
                f"the scorer must give [{len(boxes)}] scores, not {list(scores.shape)}"
            )
        return scores.astype(jnp.float32)
