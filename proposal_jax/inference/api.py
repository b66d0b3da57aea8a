"""From paths and arrays to boxes in each image's own pixels."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from proposal_jax.core.filtering import BoxFilter
from proposal_jax.core.model import Model
from proposal_jax.core.proposals import Proposals
from proposal_jax.data.images import ImageLike
from proposal_jax.errors import InputError, validate_integer
from proposal_jax.inference.runner import MAX_BATCH_SIZE, Runner, get_default_batch_size
from proposal_jax.inference.tiling import View, add_superpixels, read_views, split_image
from proposal_jax.registry import DEFAULT_METHOD, Method, load
from proposal_jax.utils import parallel

_Source = str | os.PathLike | list[View]


def propose(
    image: ImageLike,
    method: Method = DEFAULT_METHOD,
    max_proposals: int | None = None,
    *,
    labels: np.ndarray | None = None,
) -> Proposals:
    """Finds the boxes in an image that are most likely to hold an object.

    Args:
        image: a path, a PIL image, or an RGB array.
        method: a method's name, a trained model's directory, or a model.
        max_proposals: the maximum number of boxes. Default: 1,000, or a passed model's own.
        labels: an integer `[H, W]` map of superpixels, for a method that merges regions.

    Returns:
        Boxes in the image's pixels, in descending score.

    Raises:
        InputError: if an argument is invalid, or the image cannot be read.
    """
    model = load(method, max_proposals)
    views = read_views(model, image, labels)
    return Runner(model, 1)([views], map if len(views) == 1 else parallel.map_in_parallel)[0]


def propose_many(
    images: Iterable[ImageLike],
    method: Method = DEFAULT_METHOD,
    max_proposals: int | None = None,
    *,
    batch_size: int | None = None,
) -> Iterator[Proposals]:
    """Runs `propose` on a stream of images, on every core and device, reading only a little ahead.

    Args:
        images: any iterable of paths, PIL images or RGB arrays.
        method: a method's name, a trained model's directory, or a model.
        max_proposals: the maximum number of boxes. Default: 1,000, or a passed model's own.
        batch_size: at most 1,024, and reduced to the number of images. Default: 1 on a CPU, and 32
            for each accelerator.

    Returns:
        An iterator of each image's proposals, in input order.

    Raises:
        InputError: if an argument is invalid. An unreadable image raises from the iterator, after
            the results of all those before it.
    """
    shape: Sequence[int] = getattr(images, "shape", ())
    is_single_array = len(shape) == 3 and shape[2] <= 4
    if is_single_array or isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("propose_many takes several images; use propose for one")
    return stream_proposals(images, load(method, max_proposals), batch_size)


def stream_proposals(
    images: Iterable[ImageLike],
    model: Model,
    batch_size: int | None,
    box_filter: BoxFilter | None = None,
) -> Iterator[Proposals]:
    """`propose_many` for a loaded model, with an optional filter."""
    if batch_size is not None:
        validate_integer("batch_size", batch_size, 1, sys.maxsize)

    def detach_image(image: ImageLike) -> _Source:
        """Reads at once what a source may reuse or close, as video readers do."""
        return image if isinstance(image, str | os.PathLike) else split_image(model, image)

    def read_source(source: _Source) -> list[View] | InputError:
        try:
            views = source if isinstance(source, list) else split_image(model, source)
            return [add_superpixels(model, view) for view in views]
        except InputError as error:
            return error

    def run_batch(
        runner: Runner, sources: Sequence[_Source], batch: list[list[View] | InputError]
    ) -> tuple[list[Proposals], InputError | None]:
        """Returns the results up to the first unreadable image, and that image's error."""
        image_views: list[list[View]] = []
        for views in batch:
            if isinstance(views, InputError):
                return runner(image_views), views
            image_views.append(views)
        return runner(image_views), None

    def iterate_results() -> Iterator[Proposals]:
        # A first batch that is not full shows the size of the job.
        size = min(batch_size or get_default_batch_size(model), MAX_BATCH_SIZE + 1)
        batches = _iterate_batches(map(detach_image, images), size)
        first_batch = next(batches, None)
        if first_batch is None:
            return
        image_count = len(first_batch) if len(first_batch) <= MAX_BATCH_SIZE else None
        runner = Runner(model, batch_size, box_filter, image_count)
        for results, error in parallel.map_batches_in_parallel(
            read_source,
            functools.partial(run_batch, runner),
            itertools.chain([first_batch], batches),
            runner.worker_count,
        ):
            yield from results
            if error:
                raise error

    return iterate_results()


def _iterate_batches(images: Iterator[_Source], size: int) -> Iterator[list[_Source]]:
    """Yields lists of `size` images, including a partial one before the source raises."""
    while True:
        batch: list[_Source] = []
        try:
            batch.extend(itertools.islice(images, size))
        finally:
            if batch:
                yield batch
        if len(batch) < size:
            return
