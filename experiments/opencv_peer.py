"""Times one of OpenCV's proposal methods on one thread, for `benchmark.py`.

python experiments/opencv_peer.py JOB.json RESULT.npz
python experiments/opencv_peer.py --version

It runs in a separate environment with only `opencv-contrib-python-headless`, because every OpenCV
wheel overwrites the same `cv2`. Its boxes are 0-based `(x0, y0, x1, y1)` with exclusive ends.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

Proposer = Callable[[str], np.ndarray]

contrib: Any = cv2  # the type stubs of the plain wheel lack the contrib modules


def create_bing(job: dict[str, Any], temporary_directory: str) -> Proposer:
    """Returns BING, which outputs 1-based inclusive corners, and costs rather than scores."""
    detector = contrib.saliency.ObjectnessBING_create()
    detector.setTrainingPath(job["bing_model"])
    detector.setBBResDir(temporary_directory)

    def propose(path: str) -> np.ndarray:
        succeeded, boxes = detector.computeSaliency(cv2.imread(path))
        if not succeeded:
            sys.exit(f"BING could not use the model in {job['bing_model']}")
        order = np.argsort(np.ravel(detector.getobjectnessValues()), kind="stable")
        return boxes.reshape(-1, 4)[order] - [1, 1, 0, 0]

    return propose


def create_selective_search(job: dict[str, Any], temporary_directory: str) -> Proposer:
    """Returns Selective Search, which outputs 0-based (x, y, width, height)."""
    detector = contrib.ximgproc.segmentation.createSelectiveSearchSegmentation()

    def propose(path: str) -> np.ndarray:
        detector.setBaseImage(cv2.imread(path))
        if job["peer"] == "selective_search_quality":
            detector.switchToSelectiveSearchQuality()
        else:
            detector.switchToSelectiveSearchFast()
        boxes = detector.process()
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    return propose


def create_edge_boxes(job: dict[str, Any], temporary_directory: str) -> Proposer:
    """Returns EdgeBoxes, which reads thinned edges and outputs 1-based (x, y, width, height)."""
    detector = contrib.ximgproc.createEdgeBoxes(maxBoxes=job["max_proposals"])

    def propose(path: str) -> np.ndarray:
        with np.load(path) as edges:
            strength = edges["strength"].astype(np.float32)
            normal = edges["normal"].astype(np.float32)
        boxes = np.reshape(detector.getBoundingBoxes(strength, normal)[0], (-1, 4))
        return np.hstack([boxes[:, :2] - 1, boxes[:, :2] + boxes[:, 2:]])

    return propose


PROPOSER_FACTORIES = {
    "bing": create_bing,
    "edge_boxes": create_edge_boxes,
    "selective_search": create_selective_search,
    "selective_search_quality": create_selective_search,
}


def main(arguments: Sequence[str]) -> None:
    if arguments[0] == "--version":
        print(sys.version, np.__version__, cv2.getBuildInformation())
        return
    job_path, result_path = arguments
    job = json.loads(Path(job_path).read_text(encoding="utf-8"))
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        propose = PROPOSER_FACTORIES[job["peer"]](job, temporary_directory)
        propose(job["paths"][0])  # warm-up
        start = time.perf_counter()
        boxes = [propose(path)[: job["max_proposals"]] for path in job["paths"]]
        seconds = time.perf_counter() - start
    np.savez(
        result_path,
        boxes=np.concatenate(boxes),
        counts=[len(image_boxes) for image_boxes in boxes],
        seconds=seconds,
        version=cv2.__version__,
    )


if __name__ == "__main__":
    main(sys.argv[1:])
