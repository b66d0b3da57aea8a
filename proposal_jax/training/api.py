"""Trains a method on a data set and saves the result."""

import dataclasses
import functools
import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from proposal_jax.checkpoints.checkpoint import Checkpoint
from proposal_jax.checkpoints.io import (
    METADATA_FILE,
    resolve_model_directory,
    restore_checkpoint,
    save_checkpoint,
    validate_model_output,
)
from proposal_jax.core.model import Model, validate_model_working_size
from proposal_jax.core.settings import apply_overrides
from proposal_jax.data.annotations import Annotation, filter_images_by_class
from proposal_jax.data.datasets import detect_dataset_format, find_training_split, read_dataset
from proposal_jax.data.validation import validate_annotations
from proposal_jax.errors import InputError
from proposal_jax.forking import validate_process
from proposal_jax.ops.boxes import box_area
from proposal_jax.registry import (
    DEFAULT_TRAINABLE_METHOD,
    format_changes,
    get_default_settings,
    get_method_spec,
    get_weights_directories,
    load,
    load_backbone,
)
from proposal_jax.training.held_out import describe_recall, split_held_out
from proposal_jax.training.job import TrainingJob
from proposal_jax.utils import files
from proposal_jax.utils.files import PathLike
from proposal_jax.utils.progress import Progress, Report, no_progress, no_report

_MIN_STEP_COUNT = 100  # of a network, unless the caller sets `epochs`


def format_trained_on(source_name: str, image_count: int, key: jax.Array) -> str:
    """Returns the start of a model's `trained_on`."""
    key_data = jax.random.key_data(key).tolist()
    return f"the box labels of {source_name} ({image_count} images, key {key_data})"


def _read_training_dataset(
    data: PathLike | Sequence[Annotation], split: str | None, image_directory: PathLike | None
) -> tuple[list[Annotation], str]:
    """Returns the validated annotations, and their name for `trained_on`."""
    if not isinstance(data, str | os.PathLike):
        if split is not None or image_directory is not None:
            raise InputError("split and images apply to a path, not to a list of annotations")
        dataset = list(data)
        if not dataset or not all(
            isinstance(image, Annotation) and image.path for image in dataset
        ):
            raise InputError(
                "data_dir must be a path, or a non-empty list of Annotation with paths"
            )
        return validate_annotations(dataset), "a list"
    split = split or find_training_split(data)
    dataset = read_dataset(data, split, image_directory)
    name = Path(data).resolve().name
    if detect_dataset_format(data) != "coco":
        return validate_annotations(dataset), f"{name} {split}"
    # COCO marks crowds as difficult, and a crowd's box does not enclose one object.
    dataset = [
        image.select_objects(~image.difficult & (box_area(image.boxes) > 0)) for image in dataset
    ]
    return validate_annotations(dataset), name


def _resolve_settings(method: str | None, initial_model: Model | None, overrides: object) -> Any:
    """Returns the settings of `initial_model`, or else of `method`, with `overrides` applied."""
    defaults = get_default_settings(trainable_only=True)
    if method is not None and method not in defaults:
        raise InputError(f"cannot train {method!r}; choose from {', '.join(defaults)}")
    if initial_model is None:
        return apply_overrides(defaults[method or DEFAULT_TRAINABLE_METHOD], overrides)

    inherited = initial_model.settings
    spec = get_method_spec(inherited)
    if method is not None and type(defaults[method]) is not type(inherited):
        raise InputError(f"method is {method!r}, but start is a {spec.family!r}; omit method")
    if spec.class_filter_field:
        inherited = apply_overrides(inherited, {spec.class_filter_field: ()})
    settings = apply_overrides(inherited, overrides)
    changed_names = [
        name
        for name in spec.architecture_fields
        if getattr(settings, name) != getattr(inherited, name)
    ]
    if changed_names:
        changes = format_changes(changed_names, inherited, settings)
        raise InputError(
            f"fine-tuning cannot change {', '.join(changed_names)} ({changes}); train without start"
        )
    return settings


def _is_interrupted_save(
    output: PathLike, checkpoint_directory: Path, settings: object, trained_on: str
) -> bool:
    """Returns whether the same run saved `output`, and was killed before it could clean up."""
    has_temporary_files = (
        checkpoint_directory.exists() or files.get_staging_directory(output).exists()
    )
    if not has_temporary_files or not Path(output, METADATA_FILE).exists():
        return False
    saved = restore_checkpoint(output)
    return saved.trained_on == trained_on and apply_overrides(settings, saved.settings) == settings


def train(
    data_dir: PathLike | Sequence[Annotation],
    output: PathLike,
    key: jax.Array,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    method: str | None = None,
    start: PathLike | None = None,
    settings: object = None,
    overwrite: bool = False,
    trunk_dir: PathLike | None = None,
    hold_out: int | None = None,
    working_size: int | None = None,
    progress: Progress = no_progress,
    report: Report = no_report,
) -> Model:
    """Trains a method on ground-truth boxes, and saves the model.

    Args:
        data_dir: a VOC or YOLO directory, a COCO file, or a list of `Annotation`.
        output: the model directory to write.
        key: a JAX random key. The same key gives the same model.
        split: a list in VOC's `ImageSets/Main`, a YOLO subdirectory, or `"all"`. Default:
            `"trainval"` or `"train"`, or `"all"` if there are no splits.
        images: for COCO or YOLO labels, the directory of their images.
        method: a trainable method's name. Default: that of `start`, or else `cascade`.
        start: a trained method's name or directory, to fine-tune.
        settings: overrides by name, or a settings object.
        overwrite: whether to replace a model that is already in `output`.
        trunk_dir: a directory with the backbone's weights. Default: download them.
        hold_out: the number of labeled images to evaluate on, and not train on. Default: with
            `start` and 10 images or more, a fifth of them, up to 50. Otherwise none.
        working_size: as for `load`. Above 500, training uses tiles. The model records it.
            Default: that of `start`.
        progress: wraps every `(steps, description, step count)`, to report progress.
        report: receives lines with the loss and the held-out recall; `print` shows them.

    Returns:
        The saved model.

    Raises:
        InputError: if the data, a setting or `output` is invalid, `OUTPUT.checkpoints` is from
            another run, or training diverges.
    """
    validate_process()
    validate_model_working_size(working_size)
    initial_model = None
    initial_arrays = None
    if start is not None:
        shipped_directories = get_weights_directories()
        start_directory = resolve_model_directory(start, shipped_directories, "trained method")
        initial_model = load(start_directory, trunk_dir=trunk_dir, working_size=working_size)
        working_size = initial_model.working_size
        initial_arrays = restore_checkpoint(start_directory).arrays
    resolved_settings = _resolve_settings(method, initial_model, settings)
    spec = get_method_spec(resolved_settings)

    dataset, source_name = _read_training_dataset(data_dir, split, images)
    if spec.class_filter_field:
        classes = getattr(resolved_settings, spec.class_filter_field)
        dataset = filter_images_by_class(dataset, classes)
    dataset, held_out = split_held_out(dataset, hold_out, is_fine_tuning=start is not None)
    trained_on = format_trained_on(source_name, len(dataset), key)
    if initial_model is not None:
        trained_on += f", after {initial_model.trained_on}"
    elif spec.pretraining:
        trained_on += f" and {spec.pretraining}"

    checkpoint_directory = Path(f"{Path(output).resolve()}.checkpoints")
    validate_model_output(output, overwrite=True)
    overwrite = overwrite or _is_interrupted_save(
        output, checkpoint_directory, resolved_settings, trained_on
    )
    validate_model_output(output, overwrite)
    if initial_model is not None and held_out and report is not no_report:
        report(f"Before: {describe_recall(initial_model, held_out)}")
    sets_epochs = "epochs" in settings if isinstance(settings, Mapping) else settings is not None
    job = TrainingJob(
        dataset,
        resolved_settings,
        key,
        initial_arrays,
        functools.partial(load_backbone, directory=trunk_dir),
        checkpoint_directory,
        progress,
        report,
        working_size,
        min_step_count=0 if sets_epochs else _MIN_STEP_COUNT,
    )
    arrays = pkgutil.resolve_name(spec.train or "")(job)
    checkpoint = Checkpoint(
        spec.family, dataclasses.asdict(resolved_settings), trained_on, arrays, working_size
    )
    save_checkpoint(checkpoint, output, overwrite)
    if checkpoint_directory.exists():
        from proposal_jax.training.loop import delete_checkpoints  # imports orbax

        delete_checkpoints(checkpoint_directory)
    model = load(Path(output), trunk_dir=trunk_dir)
    if held_out and report is not no_report:
        report(f"After: {describe_recall(model, held_out)}")
    return model
