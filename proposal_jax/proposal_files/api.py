"""`generate`, for Python."""

import os
from pathlib import Path

from proposal_jax.core.filtering import make_box_filter
from proposal_jax.core.model import Model
from proposal_jax.data.sources import read_source
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.formats.registry import choose_format, validate_output
from proposal_jax.proposal_files.generate import generate_proposals
from proposal_jax.proposal_files.job import Job, fingerprint_program
from proposal_jax.proposal_files.records import ImageProblem
from proposal_jax.registry import DEFAULT_METHOD, Method, load, load_mask_head
from proposal_jax.utils.files import PathLike
from proposal_jax.utils.progress import Progress, no_progress


def generate(
    source: PathLike,
    output: PathLike,
    method: Method = DEFAULT_METHOD,
    max_proposals: int | None = None,
    *,
    format: str | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    masks: bool = False,
    distinct: bool = False,
    exif: bool = True,
    batch_size: int | None = None,
    overwrite: bool = False,
    trunk_dir: PathLike | None = None,
    progress: Progress = no_progress,
    **limits: float,
) -> list[ImageProblem]:
    """Writes the proposal file of a data set, like the command. The same call resumes a job.

    Args:
        source: a directory of images, a list of paths, a VOC directory or a COCO `.json` file.
        output: the file to write, or the directory for a format that is one.
        method: a method's name, a trained model's directory, or any model.
        max_proposals: the maximum number of boxes. Default: 1,000, or a passed model's own.
        format: a format's name. Default: that of the extension of `output`, or the native one.
        split: for a VOC directory, a list in `ImageSets/Main`, or `"all"`.
        images: for a list or a COCO file, the directory that its paths are relative to.
        masks: whether to add polygons, in the formats `yolo` and `coco_dataset`.
        distinct: as for `Proposals.filter`.
        exif: whether to apply the EXIF orientation.
        batch_size: as for `propose_many`.
        overwrite: whether to replace an earlier output, or discard another job's journal.
        trunk_dir: a directory with the backbone's weights. Default: download them.
        progress: wraps every `(steps, description, step count)`, to report progress.
        **limits: the other arguments of `Proposals.filter`.

    Returns:
        The warnings about images, each with a `file` and a `cause`.

    Raises:
        InputError: if an argument is invalid. If an image is unreadable, `output` is written
            first, and the same call completes it after a repair.
    """
    output_path = Path(output).absolute()
    format = choose_format(format, output_path, masks)
    box_filter = make_box_filter(distinct, **limits)
    image_source = read_source(source, split, images)
    validate_output(format, output_path, overwrite=True, inputs=[source])
    model = load(method, max_proposals, trunk_dir=trunk_dir)
    name = (
        f"model-{fingerprint_program(model):08x}"
        if isinstance(method, Model)
        else os.fspath(method)
    )
    mask_head = load_mask_head(trunk_dir=trunk_dir) if masks else None
    problems = generate_proposals(
        Job(image_source, name, model, box_filter, exif, mask_head),
        output_path,
        format,
        overwrite=overwrite,
        batch_size=batch_size,
        progress=progress,
    )
    if failures := [problem for problem in problems if problem.is_unreadable]:
        raise InputError(
            f"{output}: {len(failures)} of the images could not be read, and have no boxes, "
            f"such as {failures[0].file}: {failures[0].cause}"
        )
    return problems
