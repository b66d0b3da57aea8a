"""Checks that stop a job from replacing saved proposals with those of inaccessible images."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from proposal_jax.data.entries import ImageEntry, ImageSource
from proposal_jax.errors import InputError
from proposal_jax.proposal_files.formats.native import ProposalFile


def list_saved_ids(output: Path, entries: Sequence[ImageEntry]) -> set[str]:
    """Returns the ids that `output` has proposals for; all ids if it is in another format."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return set()
    try:
        with ProposalFile(output) as saved:
            return {image.id for image, size in saved.read_index() if any(size)}
    except (InputError, OSError):
        return {entry.id for entry in entries}


def validate_unreadable_images(
    output: Path, unreadable_entries: Iterable[ImageEntry], saved_ids: Collection[str]
) -> None:
    """Raises `InputError` if any of `unreadable_entries` has saved proposals."""
    if paths := [entry.path for entry in unreadable_entries if entry.id in saved_ids]:
        raise InputError(
            f"{output}: {len(paths):,} of the images with saved results cannot be read, such as "
            f"{paths[0]}; check the images' path and drive, or choose another output"
        )


def validate_vacant_directories(
    output: Path, source: ImageSource, saved_ids: Collection[str]
) -> None:
    """Raises `InputError` if an image with saved proposals was in a directory that is now empty.

    A drive that is unmounted inside a directory source leaves no entries that could be unreadable.
    """
    prefixes = tuple(f"{name}/" for name in source.vacant_directories)
    if lost_ids := [image_id for image_id in saved_ids if image_id.startswith(prefixes)]:
        raise InputError(
            f"{output}: image {min(lost_ids)!r} has saved results, but its directory is now empty "
            "or a broken link; mount its drive, or delete that directory"
        )
