"""Runs one experiment in one directory: loads or trains a model, evaluates it, writes results."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from lib import model_cache, outputs, overlap, tables
from lib.datasets import DatasetSpec, load_dataset
from lib.fingerprints import fingerprint_dataset, fingerprint_model
from lib.result_cache import IMAGES_PER_PART, PartResult, Workdir, concatenate_parts
from lib.run_config import validate_same_config
from proposal_jax.cli import common
from proposal_jax.core.model import Model
from proposal_jax.core.settings import apply_overrides, get_retraining_fields
from proposal_jax.data.annotations import (
    Annotation,
    filter_images_by_class,
    filter_objects_by_class,
)
from proposal_jax.errors import InputError
from proposal_jax.evaluation import metrics, plots
from proposal_jax.evaluation.matching import VOC_PROTOCOLS
from proposal_jax.evaluation.metrics import Evaluation
from proposal_jax.inference.api import propose_many
from proposal_jax.inference.runner import get_default_batch_size
from proposal_jax.methods.cascade.settings import CascadeSettings
from proposal_jax.registry import get_default_settings, load
from proposal_jax.training.api import train
from proposal_jax.utils import files
from proposal_jax.utils.markdown import format_markdown_table

_METRICS_FILE = "metrics.json"
_PARTS_DIRECTORY = "parts"
_METRICS_KIND = outputs.define_json_kind("an experiment's metrics", ["experiment", "protocols"])
_PLOT_FUNCTIONS = {
    "recall_iou.png": plots.plot_recall_against_iou,
    "recall_count.png": plots.plot_recall_against_count,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """The inputs that determine an experiment's results.

    Attributes:
        dataset: the evaluation images.
        method: a method's name, or a trained model's directory.
        settings: overrides of the method's settings, by name.
        max_proposals: the maximum number of boxes per image.
        train: forces training, which a setting that requires training also does. VOC only.
        train_split: the split of `dataset.data_dir` to train on.
        seed: the seed of the training key.
    """

    dataset: DatasetSpec
    method: str
    settings: Mapping[str, Any]
    max_proposals: int
    train: bool = False
    train_split: str = "trainval"
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that do not change an experiment's results."""

    protocol: str  # for the tables and plots
    overwrite: bool = False
    batch_size: int | None = None
    trunk_dir: str | None = None
    voc_classes: tuple[str, ...] = ()  # reported separately from the other classes
    allow_train_overlap: bool = False


class _PreparedModel(NamedTuple):
    """A model, with the number of evaluation images that it was trained on and a note on them."""

    model: Model
    overlap_count: int
    overlap_note: str


def run_experiment(experiment: Experiment, workdir: Path, options: RunOptions) -> str:
    """Writes `metrics.json` and two plots to `workdir`, and returns the tables.

    Repeating an experiment reuses its model. Replacing another's files requires `overwrite`.
    """
    config = _serialize_experiment(experiment)
    _validate_outputs(workdir, config, options.overwrite)
    dataset = load_dataset(experiment.dataset)
    model, overlap_count, overlap_note = _prepare_model(experiment, dataset, workdir, options)
    workdir.mkdir(parents=True, exist_ok=True)

    if isinstance(model.settings, CascadeSettings):
        # A class-specific model is evaluated on its classes only.
        dataset = filter_objects_by_class(dataset, model.settings.classes)
    evaluations = _evaluate_model(model, dataset, workdir, options)
    report = {
        "experiment": config,
        "settings": dataclasses.asdict(model.settings),
        "trained_on": model.trained_on,
        "images": len(dataset),
        "train_overlap": overlap_count,
        "protocols": {name: evaluation.summarize() for name, evaluation in evaluations.items()},
    }
    outputs.write_json(workdir / _METRICS_FILE, report)

    evaluation = evaluations[options.protocol]
    dataset_name = f"{config['data_dir']} {config['split']}"
    title = f"{Path(experiment.method).name}, {dataset_name}, {options.protocol}"
    for file_name, plot_evaluation in _PLOT_FUNCTIONS.items():
        outputs.write_plot(workdir / file_name, plot_evaluation(evaluation, title))
    heading = (
        f"{title}: {len(dataset)} images, {len(evaluation.classes)} objects\n"
        f"Trained on {model.trained_on}"
    )
    return outputs.join_paragraphs(heading, overlap_note, *_format_tables(evaluation, options))


def run_unseen_experiment(experiment: Experiment, workdir: Path, options: RunOptions) -> str:
    """Returns the recall of the training classes, from `experiment.settings`, and of the others."""
    training_classes = experiment.settings["classes"]
    dataset = load_dataset(experiment.dataset)
    model, _, overlap_note = _prepare_model(experiment, dataset, workdir, options)
    evaluation = _evaluate_model(model, dataset, workdir, options)[options.protocol]
    unseen_rows = tables.tabulate_unseen_recall(evaluation, dataset, training_classes)
    return outputs.join_paragraphs(
        f"{len(dataset)} images. Trained on {', '.join(training_classes)}.",
        overlap_note,
        format_markdown_table(unseen_rows) if unseen_rows else "",
        format_markdown_table(tables.tabulate_seen_unseen(evaluation, training_classes, "seen")),
    )


def _serialize_experiment(experiment: Experiment) -> dict[str, Any]:
    """Returns the `experiment` entry of `metrics.json`, which holds no absolute data paths."""
    dataset = experiment.dataset
    return {
        "data_dir": Path(dataset.data_dir).resolve().name,
        "split": Path(dataset.annotations).name if dataset.annotations else dataset.split,
        "limit": dataset.limit,
        **{name: value for name, value in vars(experiment).items() if value is not dataset},
    }


def _format_tables(evaluation: Evaluation, options: RunOptions) -> list[str]:
    row_lists = (
        tables.tabulate_by_class(evaluation, 1000),
        tables.tabulate_seen_unseen(evaluation, options.voc_classes, "in VOC"),
        evaluation.tabulate_by_count((1, 10, 100, 1000, 5000)),
        metrics.tabulate_by_threshold(evaluation),
    )
    return [format_markdown_table(rows) for rows in row_lists if rows]


def _evaluate_model(
    model: Model, dataset: Sequence[Annotation], workdir: Path, options: RunOptions
) -> dict[str, Evaluation]:
    """Returns the evaluation under every protocol that applies to the data set's format."""
    protocols = VOC_PROTOCOLS if options.protocol in VOC_PROTOCOLS else [options.protocol]
    metrics.validate_protocols(dataset, protocols)
    # Other inputs give other names, so their parts do not conflict with these.
    inputs = [fingerprint_model(model), fingerprint_dataset(dataset)]
    checksum = files.compute_json_checksum([*inputs, model.max_proposals, protocols])
    cache = Workdir(workdir / _PARTS_DIRECTORY)
    batch_size = options.batch_size or get_default_batch_size(model)

    def evaluate_part(images: Sequence[Annotation]) -> PartResult:
        proposals = propose_many(
            (image.path for image in images), model, batch_size=options.batch_size
        )
        return PartResult(metrics.match_dataset(images, proposals, protocols))

    parts = cache.compute_in_parts(
        f"{checksum:08x}_",
        {},
        dataset,
        evaluate_part,
        IMAGES_PER_PART * batch_size,
        common.show_progress,
    )
    return concatenate_parts(parts)


def _validate_outputs(workdir: Path, config: Mapping[str, Any], overwrite: bool) -> None:
    path = workdir / _METRICS_FILE
    files.validate_output_path(path, _METRICS_KIND, overwrite=True)
    if path.exists() and not overwrite:
        validate_same_config(path, json.loads(path.read_bytes())["experiment"], config)
    for file_name in _PLOT_FUNCTIONS:
        files.validate_output_path(workdir / file_name, outputs.PLOT_KIND, overwrite=True)


def _prepare_model(
    experiment: Experiment, dataset: Sequence[Annotation], workdir: Path, options: RunOptions
) -> _PreparedModel:
    """Returns the model to evaluate on `dataset`: a stored one, or one trained into `workdir`."""
    if experiment.dataset.annotations:  # a COCO file has no training split
        return _load_model(experiment, dataset, options)
    method = experiment.method
    base_settings = (
        get_default_settings().get(method) or load(method, trunk_dir=options.trunk_dir).settings
    )
    settings = apply_overrides(base_settings, experiment.settings)
    if not experiment.train and not get_retraining_fields(base_settings, settings):
        return _load_model(experiment, dataset, options)
    trainable_methods = get_default_settings(trainable_only=True)
    if method not in trainable_methods:
        raise InputError(
            f"method is {method!r}, but training requires one of {', '.join(trainable_methods)}"
        )
    return _train_model(experiment, settings, dataset, workdir / "model", options)


def _load_model(
    experiment: Experiment, dataset: Sequence[Annotation], options: RunOptions
) -> _PreparedModel:
    model = load(
        experiment.method,
        experiment.max_proposals,
        settings=experiment.settings,
        trunk_dir=options.trunk_dir,
    )
    overlap_count = overlap.count_box_overlap(
        model.trained_on, dataset, experiment.dataset.data_dir, experiment.dataset.annotations
    )
    overlap_note = overlap.validate_overlap(
        {experiment.method: overlap_count}, len(dataset), options.allow_train_overlap
    )
    return _PreparedModel(model, overlap_count, overlap_note)


def _train_model(
    experiment: Experiment,
    settings: CascadeSettings,
    dataset: Sequence[Annotation],
    model_directory: Path,
    options: RunOptions,
) -> _PreparedModel:
    data_dir = experiment.dataset.data_dir
    training_images = filter_images_by_class(
        load_dataset(DatasetSpec(data_dir, experiment.train_split)), settings.classes
    )
    overlap_count = overlap.count_shared_images(training_images, dataset)
    overlap_note = overlap.validate_overlap(
        {experiment.method: overlap_count}, len(dataset), options.allow_train_overlap
    )
    inputs = {
        "data": fingerprint_dataset(training_images),
        "train_split": experiment.train_split,
        "settings": dataclasses.asdict(settings),
        "seed": experiment.seed,
    }
    run_training = functools.partial(
        train,
        data_dir,
        model_directory,
        jax.random.key(experiment.seed),
        split=experiment.train_split,
        method=experiment.method,
        settings=settings,
        overwrite=options.overwrite,
        trunk_dir=options.trunk_dir,
        progress=common.show_progress,
    )
    model_cache.ensure_trained(model_directory, inputs, options.overwrite, run_training)
    model = load(model_directory, experiment.max_proposals, trunk_dir=options.trunk_dir)
    return _PreparedModel(model, overlap_count, overlap_note)
