"""Times a method through each interface: cold and warm, by image size, single and batched."""

import collections
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from lib import timing
from proposal_jax.core.model import Model
from proposal_jax.data.images import ImageLike
from proposal_jax.inference.api import propose, propose_many
from proposal_jax.inference.runner import PaddedBatch, pad_views
from proposal_jax.inference.tiling import read_views
from proposal_jax.ops.boxes import box_iou
from proposal_jax.ops.platform import assume_platform
from proposal_jax.registry import load
from proposal_jax.utils.markdown import Row

_MAX_IMAGE_COUNT = 9
_MIN_AGREEMENT_IOU = 0.95


def time_warm_propose(model: Model, images: Sequence[ImageLike]) -> float:
    """Returns the median seconds of `propose` on the first images, after one call that compiles."""
    propose(images[0], model)
    return statistics.median(
        timing.measure_seconds(propose, image, model) for image in images[:_MAX_IMAGE_COUNT]
    )


def build_batch(model: Model, images: Sequence[ImageLike], batch_size: int) -> PaddedBatch:
    """Returns the whole views of the first images, repeated if there are too few."""
    batch = itertools.islice(itertools.cycle(images), batch_size)
    return pad_views(model, [read_views(model, image)[0] for image in batch], batch_size)


def time_apply(model: Model, images: Sequence[ImageLike], batch_size: int) -> float:
    """Returns the warm seconds per image of `model.apply`, on a batch already on the device."""
    inputs = jax.device_put(build_batch(model, images, batch_size))
    with assume_platform():  # otherwise the programs of both platforms are traced
        seconds = timing.measure_warm_seconds(jax.jit(model.apply), model.params, *inputs)
    return seconds / batch_size


def time_propose_many(model: Model, paths: Sequence[Path], batch_size: int) -> float:
    """Returns the warm seconds per image of `propose_many`, on `paths` repeated.

    The job grows until it lasts `MIN_TOTAL_SECONDS`, so that filling the pipeline is a small part.
    """

    def time_job(image_count: int) -> float:
        job = itertools.islice(itertools.cycle(paths), image_count)
        results = propose_many(job, model, batch_size=batch_size)
        return timing.measure_seconds(collections.deque, results, 0)

    # Whole batches that include every path compile every padded shape.
    image_count = len(paths) + -len(paths) % batch_size
    time_job(image_count)
    while (seconds := time_job(image_count)) < timing.MIN_TOTAL_SECONDS:
        image_count *= 4
    return seconds / image_count


def measure_command(method: str, image_path: Path, trunk_dir: str | None) -> dict[str, float]:
    """Times `proposal-jax propose`, with an empty and with a filled cache."""
    backbone_flags = [f"--trunk_dir={trunk_dir}"] if trunk_dir else []
    return timing.measure_command_seconds(
        "propose", image_path, f"--method={method}", *backbone_flags
    )


def measure_startup(method: str, image_path: Path, trunk_dir: str | None) -> Row:
    """Times the command beside a process that only starts JAX, and `propose` by image size."""
    model = load(method, trunk_dir=trunk_dir)
    size_row = timing.measure_ms_by_image_size(lambda path: propose(path, model), image_path)
    command_row = measure_command(method, image_path, trunk_dir)
    jax_seconds = timing.measure_jax_startup_seconds()
    ratios = {
        f"{name.removesuffix(', s')}, times JAX alone": seconds / jax_seconds
        for name, seconds in command_row.items()
    }
    return {"method": method, "JAX alone, s": jax_seconds, **command_row, **ratios, **size_row}


def measure_single_calls(
    model: Model, paths: Sequence[Path], proposal_counts: Sequence[int]
) -> dict[str, float]:
    """Times `propose` for each of `proposal_counts`, and by image size for the first count."""
    first_model = model.replace(max_proposals=proposal_counts[0])
    row = {"first call, s": timing.measure_seconds(propose, paths[0], first_model)}
    for count in proposal_counts:
        seconds = time_warm_propose(model.replace(max_proposals=count), paths)
        row[f"propose, {count:,} boxes, ms"] = 1000 * seconds
    return row | timing.measure_ms_by_image_size(lambda path: propose(path, first_model), paths[0])


def measure_batches(model: Model, paths: Sequence[Path], batch_size: int) -> dict[str, float]:
    """Times `propose_many` from files, and `model.apply` on images already on the device."""
    seconds_per_image = time_propose_many(
        model, paths[: max(batch_size, _MAX_IMAGE_COUNT)], batch_size
    )
    return {
        f"propose_many, batch {batch_size}, ms an image": 1000 * seconds_per_image,
        f"apply, batch {batch_size}, ms an image": 1000 * time_apply(model, paths, batch_size),
    }


def compute_device_agreement(
    model: Model, images: Sequence[ImageLike], reference_device: jax.Device
) -> float:
    """Returns the fraction of the default device's boxes that `reference_device` also proposes."""
    images = images[:_MAX_IMAGE_COUNT]
    actual_boxes = [propose(image, model).boxes for image in images]
    with jax.default_device(reference_device):
        reference_model = jax.device_put(model, reference_device)
        expected_boxes = [propose(image, reference_model).boxes for image in images]
    best_ious = [
        box_iou(actual, expected).max(axis=1, initial=0)
        for actual, expected in zip(actual_boxes, expected_boxes, strict=True)
    ]
    return float((np.concatenate(best_ious) >= _MIN_AGREEMENT_IOU).mean())


def transpose_rows(rows: Sequence[Row]) -> list[Row]:
    """Returns one row per measurement and one column per method, from one row per method."""
    measurements = [name for name in rows[0] if name != "method"] if rows else []
    return [{"": name} | {row["method"]: row[name] for row in rows} for name in measurements]
