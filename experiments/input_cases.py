"""The measurements of `benchmark_inputs.py`, each of which runs in a separate process.

python experiments/input_cases.py CASE DATA_DIR LIMIT TEMPORARY_DIRECTORY

It prints one line of JSON. It uses only the public interface, so it also runs on other releases.
"""

import json
import resource
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

import proposal_jax as pj

Measurements = dict[str, float]

_IMAGES_PER_STRIP = 12
_TIMED_METHODS = "contour_symmetry", "sas", "refined", "cascade", "cascade_paper"


class CaseInputs(NamedTuple):
    """A VOC directory, the number of test images to use, and a directory for generated files."""

    data_dir: Path
    limit: int
    temporary_directory: Path


def compute_average_recall(
    dataset: Sequence[pj.Annotation], images: Iterable[Path | np.ndarray], count: int
) -> float:
    boxes = (proposals.boxes for proposals in pj.propose_many(images))
    return pj.evaluate(dataset, boxes)["best_overlap"].average_recall(count)


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_bit_depths(inputs: CaseInputs) -> Measurements:
    """Returns the recall on 8-bit gray images, and on them dithered to two 16-bit ranges."""
    dataset = pj.read_voc(inputs.data_dir, "test")[: inputs.limit]
    images = [cv2.cvtColor(pj.read_image(image.path), cv2.COLOR_RGB2GRAY) for image in dataset]
    measurements = {"AR@100, 8-bit": compute_average_recall(dataset, images, 100)}
    rng = np.random.default_rng(0)
    for name, offset, span in (("10-bit", 0, 1024), ("thermal range", 29300, 400)):
        uint16_images = (
            (offset + (image + rng.random(image.shape)) * (span / 256)).astype(np.uint16)
            for image in images
        )
        measurements[f"AR@100, {name}"] = compute_average_recall(dataset, uint16_images, 100)
    return measurements


def measure_strips(inputs: CaseInputs) -> Measurements:
    """Returns the recall on 500x375 images, separate and concatenated horizontally."""
    candidates = pj.read_voc(inputs.data_dir, "test")[: 4 * inputs.limit]
    dataset = [image for image in candidates if pj.read_image(image.path).shape[:2] == (375, 500)]
    dataset = dataset[: min(len(dataset), inputs.limit) // _IMAGES_PER_STRIP * _IMAGES_PER_STRIP]
    groups = [
        dataset[start : start + _IMAGES_PER_STRIP]
        for start in range(0, len(dataset), _IMAGES_PER_STRIP)
    ]
    strips = [
        pj.Annotation(
            "strip",
            Path("strip"),
            np.vstack([image.boxes + [500 * index, 0] * 2 for index, image in enumerate(group)]),
            np.concatenate([image.classes for image in group]),
            np.concatenate([image.difficult for image in group]),
        )
        for group in groups
    ]
    images = [np.hstack([pj.read_image(image.path) for image in group]) for group in groups]
    return {
        "AR@100, apart": compute_average_recall(dataset, (image.path for image in dataset), 100),
        "AR@1000, twelve joined": compute_average_recall(strips, images, 1000),
        "twelve joined, s": measure_seconds(pj.propose, images[0]),
    }


def measure_common_sizes(inputs: CaseInputs) -> Measurements:
    """Returns the median time of a warm `propose` call on JPEG files of common sizes."""
    image = Image.fromarray(pj.read_image(pj.read_voc(inputs.data_dir, "test")[1].path))
    measurements = {}
    for width, height in ((500, 375), (1920, 1080), (4000, 3000)):
        path = inputs.temporary_directory / "image.jpg"
        image.resize((width, height)).save(path, quality=90)
        for method in _TIMED_METHODS:
            pj.propose(path, method)
            durations: list[float] = []
            while sum(durations) < 1.5:
                durations.append(measure_seconds(pj.propose, path, method))
            measurements[f"{method}, {width}x{height}, ms"] = 1000 * statistics.median(durations)
    return measurements


def measure_tiles(inputs: CaseInputs) -> Measurements:
    """Returns the time of `cascade` on the tiles of a 4000x3000 image."""
    image = pj.read_image(pj.read_voc(inputs.data_dir, "test")[1].path)
    large_image = np.tile(image, (12, 16, 1))[:3000, :4000]
    measurements = {}
    for count in (20_000, 100_000):
        model = pj.load("cascade", count, working_size=4000)
        pj.propose(image, model.replace(working_size=500))  # compiles
        measurements[f"tiles, {count:,} boxes, s"] = measure_seconds(pj.propose, large_image, model)
    return measurements


def measure_generate(name: str, source: Path, *flags: str) -> Measurements:
    output = source.with_name("output.proposals")
    sys.argv = ["", "generate", str(source), "--method=cascade", f"--output={output}", *flags]
    seconds = measure_seconds(runpy.run_module, "proposal_jax", None, "__main__")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return {f"{name}, s": seconds, f"{name}, peak GB": peak_bytes / 1e9}


def measure_large_images(inputs: CaseInputs) -> Measurements:
    """Returns the time and peak memory of `generate` on three PNG files of 400 megapixels."""
    directory = inputs.temporary_directory / "images"
    directory.mkdir()
    row = np.arange(20_000 * 3, dtype=np.uint8).reshape(1, -1, 3)
    cv2.imwrite(str(directory / "0.png"), row.repeat(20_000, axis=0))
    for name in ("1.png", "2.png"):
        (directory / name).hardlink_to(directory / "0.png")
    return measure_generate("three 400 MP PNGs", directory)


def measure_large_json(inputs: CaseInputs) -> Measurements:
    """Returns the time and peak memory of `generate` on a 1 GB COCO file of polygons."""
    Image.new("RGB", (64, 64)).save(inputs.temporary_directory / "a.jpg")
    entry = json.dumps({"image_id": 1, "bbox": [1, 2, 3, 4], "segmentation": [[123.45] * 100]})
    path = inputs.temporary_directory / "labels.json"
    with path.open("w", encoding="ascii") as file:
        file.write('{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [')
        file.writelines(f"{entry}," for _ in range(10**9 // len(entry)))
        file.write(f"{entry}]}}")
    return measure_generate("1 GB COCO file", path, f"--images={inputs.temporary_directory}")


CASES = {
    "depth": measure_bit_depths,
    "strips": measure_strips,
    "ordinary": measure_common_sizes,
    "tiles": measure_tiles,
    "large_images": measure_large_images,
    "large_json": measure_large_json,
}

if __name__ == "__main__":
    case, data_dir, limit, temporary_directory = sys.argv[1:]
    print(
        json.dumps(CASES[case](CaseInputs(Path(data_dir), int(limit), Path(temporary_directory))))
    )
