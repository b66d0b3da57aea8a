"""Runs a model on views of images, in batches over every local device."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int, UInt8

from proposal_jax.caching.models import identify_program
from proposal_jax.caching.programs import BatchFunction, get_cached_program
from proposal_jax.core.filtering import SIZE_FIELDS, BoxFilter, check_box_sizes
from proposal_jax.core.model import Model, validate_scores
from proposal_jax.core.proposals import Proposals
from proposal_jax.errors import validate_integer
from proposal_jax.inference import preprocessing
from proposal_jax.inference.deduplication import join_views
from proposal_jax.inference.platform import get_batching_policy
from proposal_jax.inference.tiling import Ownership, View, get_padded_side, map_boxes_to_images
from proposal_jax.ops.nms import PaddedProposals
from proposal_jax.ops.platform import assume_platform
from proposal_jax.utils import parallel

MAX_BATCH_SIZE = 1024
_MAX_CONCURRENT_IMAGES = 2 * MAX_BATCH_SIZE
_MIN_FILTERED_COUNT = 1000  # the proposals that a filter on the host chooses from


class _ViewFilter(NamedTuple):
    """A `BoxFilter` and a view's `Ownership`, as the `CandidateFilter` of `Model.apply`."""

    scale: Any  # (x, y), to the image's pixels
    limits: Any  # `BoxFilter.size_limits`
    ownership: Ownership

    def contains(self, boxes: Float[Array, "n 4"]) -> Bool[Array, "n"]:
        sizes = (boxes[:, 2:] - boxes[:, :2]) * self.scale[None]
        return check_box_sizes(sizes, self.limits) & self.ownership.contains(boxes)


class PaddedBatch(NamedTuple):
    """The arrays that `Model.apply` takes after `params`."""

    images: UInt8[np.ndarray, "b h w 3"]
    sizes: Int[np.ndarray, "b 2"]
    labels: Int[np.ndarray, "b ... h w"] | None


def pad_views(model: Model, views: Sequence[View], batch_size: int) -> PaddedBatch:
    """Returns the views as a batch of `batch_size`, padded to the shape that `model` runs at."""
    side = get_padded_side(model)
    shape = side, side
    if model.uses_size_buckets:
        heights, widths = zip(*(view.pixels.shape[:2] for view in views), strict=True)
        shape = preprocessing.get_bucket_shape((max(heights), max(widths)), side)
    images, sizes = preprocessing.pad_batch([view.pixels for view in views], shape, batch_size)
    label_maps = [view.labels for view in views if view.labels is not None]
    labels = preprocessing.pad_labels(label_maps, shape, batch_size) if label_maps else None
    return PaddedBatch(images, sizes, labels)


def _apply_to_shard(
    model: Model, shared: tuple[Any, Array | None], shard: tuple[Any, _ViewFilter]
) -> PaddedProposals:
    (params, limit), (batch, filters) = shared, shard
    with assume_platform():
        return model.apply(params, batch.images, batch.sizes, batch.labels, filters, limit)


@functools.partial(jax.jit, static_argnums=0)
def _apply_model(
    sharding: NamedSharding | None, model: Model, shared: Any, batch: Any
) -> PaddedProposals:
    apply = parallel.shard_function(functools.partial(_apply_to_shard, model), sharding)
    return apply(shared, batch)


def _get_program(model: Model, sharding: NamedSharding | None) -> BatchFunction:
    """Returns the compiled `_apply_to_shard`. Fields that do not affect it are not in its key."""
    model = model.replace(
        params=None,
        working_size=None,
        max_proposals=1 if model.supports_limit else model.max_proposals,
    )
    if identity := identify_program(model):
        return get_cached_program(functools.partial(_apply_to_shard, model), identity, sharding)
    return functools.partial(_apply_model, sharding, model)


def _collect_proposals(
    views: Sequence[View], outputs: Sequence[Array], limit: int | None
) -> list[Proposals]:
    """Returns each view's valid rows in its image's pixels; with `limit`, the best ones, sorted.

    It works on the whole batch, since the interpreter's time per call would limit an accelerator.
    """
    boxes, scores, valid = (array[: len(views)] for array in jax.device_get(tuple(outputs)))
    validate_scores(scores)
    counts = valid.sum(axis=1)
    if limit is None:
        rows = np.flatnonzero(valid)
    else:
        counts = np.minimum(counts, limit)
        order = _sort_rows(np.where(valid, scores, -np.inf))[:, :limit]
        order += valid.shape[1] * np.arange(len(views))[:, None]
        rows = order[np.arange(order.shape[1]) < counts[:, None]]
    boxes = map_boxes_to_images(views, boxes.reshape(-1, 4).take(rows, axis=0), counts)
    scores = scores.take(rows)
    bounds = itertools.pairwise([0, *counts.cumsum().tolist()])
    return [
        Proposals(boxes[start:stop].copy(), scores[start:stop].copy(), view.image_size)
        for view, (start, stop) in zip(views, bounds, strict=True)
    ]


def _sort_rows(scores: Float[np.ndarray, "b n"]) -> Int[np.ndarray, "b n"]:
    """Returns the stable descending `argsort` of float32 rows, by the faster `sort`."""
    bits = (-scores).view(np.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # integers in the total order of `lax.top_k`
    keys = ordered_bits.astype(np.int64) << 32 | np.arange(scores.shape[1])
    keys.sort(axis=1)
    return keys & 0xFFFFFFFF


def get_default_batch_size(model: Model) -> int:
    """Returns the batch size over all devices. A large one would only wait for a `segmenter`."""
    device_batch_size = 1 if model.segmenter else get_batching_policy().device_batch_size
    return device_batch_size * jax.local_device_count()


class Runner:
    """A model on its devices. Threads may share one.

    Attributes:
        batch_size: the requested one, but at most `image_count` if that is given.
        worker_count: how many threads should run batches, given their memory.
    """

    def __init__(
        self,
        model: Model,
        batch_size: int | None,
        box_filter: BoxFilter | None = None,
        image_count: int | None = None,
    ) -> None:
        if batch_size is None:
            batch_size = get_default_batch_size(model)
        elif image_count is not None and isinstance(batch_size, numbers.Integral):
            batch_size = min(batch_size, max(image_count, 1))
        validate_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self.batch_size = int(batch_size)
        self.worker_count = min(parallel.get_worker_count(), _MAX_CONCURRENT_IMAGES // batch_size)
        box_filter = box_filter or BoxFilter()
        # Size limits apply to the candidates, and the others to the selected proposals.
        self._size_limits = box_filter.size_limits
        limits = box_filter.active_limits
        self._host_filter = BoxFilter(
            **{name: limits[name] for name in limits.keys() - SIZE_FIELDS}
        )
        self._max_count = model.max_proposals
        if self._host_filter.active_limits:
            model = model.replace(max_proposals=max(model.max_proposals, _MIN_FILTERED_COUNT))
        sharding = parallel.make_batch_sharding(self.batch_size)
        self._model = model
        self._program = _get_program(model, sharding if sharding.num_devices > 1 else None)
        params = model.params
        if sharding.num_devices > 1:
            params = jax.device_put(params, parallel.make_replicated_sharding(sharding))
        else:  # a user's NumPy arrays would be transferred with every batch
            params = jax.tree.map(
                lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, params
            )
        self._limit = model.max_proposals if model.supports_limit else None
        self._shared = params, None if self._limit is None else np.int32(self._limit)

    def __call__(
        self, images: Sequence[Sequence[View]], map_batches: Callable[..., Iterable[Any]] = map
    ) -> list[Proposals]:
        """Returns each image's proposals. `map_batches` is `map`, or a parallel equivalent."""
        batches = itertools.batched(itertools.chain.from_iterable(images), self.batch_size)
        results = itertools.chain.from_iterable(map_batches(self._run_batch, batches))
        proposals = [
            join_views(list(itertools.islice(results, len(views))), self._model.max_proposals)
            for views in images
        ]
        if not self._host_filter.active_limits:
            return proposals
        return [result.apply_filter(self._host_filter, self._max_count) for result in proposals]

    def _run_batch(self, views: Sequence[View]) -> list[Proposals]:
        rows = [*views, *[views[0]] * (self.batch_size - len(views))]
        filters = _ViewFilter(
            np.float32([view.scale[:2] for view in rows]),
            np.float32([self._size_limits] * len(rows)),
            Ownership(*map(np.float32, zip(*(view.ownership for view in rows), strict=True))),
        )
        batch = pad_views(self._model, views, self.batch_size)
        outputs = self._program(self._shared, (batch, filters))
        return _collect_proposals(views, outputs, self._limit)
