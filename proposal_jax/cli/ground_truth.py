"""The flags and the reading that `evaluate` and `compare` share."""

import argparse
from pathlib import Path
from typing import NamedTuple

from proposal_jax.cli.common import print_status
from proposal_jax.cli.flags import SPLIT_HELP
from proposal_jax.data.annotations import Annotation
from proposal_jax.data.datasets import detect_dataset_format, find_training_split, read_dataset
from proposal_jax.errors import InputError
from proposal_jax.evaluation.matching import PROTOCOLS
from proposal_jax.evaluation.metrics import Evaluation, evaluate
from proposal_jax.evaluation.precision import PrecisionEvaluation, evaluate_precision
from proposal_jax.proposal_files.formats.registry import list_readable_formats
from proposal_jax.proposal_files.reader import pair_proposals

FILE_HELP = f"Proposals from any tool, in one of: {', '.join(list_readable_formats())}."
ANNOTATIONS_HELP = "A VOC or YOLO directory, or a COCO .json file."


class FileEvaluation(NamedTuple):
    """The results of one proposal file. Without scores, it is ordered by rank alone."""

    recall: Evaluation
    precision: PrecisionEvaluation
    has_scores: bool


def add_ground_truth_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `read_ground_truth` reads, apart from `annotations`."""
    parser.add_argument("--split", help=SPLIT_HELP)
    parser.add_argument("--images", help="For YOLO labels: the directory of their images.")
    parser.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        help="The matching protocol. Default: coco for COCO, and otherwise best_overlap.",
    )


def read_ground_truth(arguments: argparse.Namespace) -> tuple[list[Annotation], str]:
    """Returns the annotations and the protocol."""
    path = arguments.annotations
    is_coco = detect_dataset_format(path) == "coco"
    if arguments.split is None and find_training_split(path) != "all":
        raise InputError(f"{path}: has split lists; pass --split, such as test or all")
    # Evaluation reads no pixels, so a COCO file's images need not be in this directory.
    image_directory = arguments.images or (path.parent if is_coco else None)
    dataset = read_dataset(path, arguments.split, image_directory)
    return dataset, arguments.protocol or ("coco" if is_coco else "best_overlap")


def evaluate_file(path: Path, dataset: list[Annotation], protocol: str) -> FileEvaluation:
    """Evaluates a proposal file, and warns of the images that it lacks."""
    pairing = pair_proposals(dataset, path)
    recall = evaluate(dataset, pairing.iterate_proposals(), [protocol])[protocol]
    precision = evaluate_precision(dataset, pairing.iterate_proposals(), protocol)
    for count, cause in (
        (pairing.missing_count, "lacks {} of the images"),
        (pairing.unreadable_count, "records {} of the images as unreadable"),
    ):
        if count:
            print_status(f"warning: {path} {cause.format(count)}; their objects count as missed")
    has_scores = (precision.scores != -precision.ranks).any()  # see `sort_by_score`
    return FileEvaluation(recall, precision, bool(has_scores))
