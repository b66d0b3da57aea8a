"""Caches each finished part of a study in a file, so that an interrupted study resumes."""

import dataclasses
import functools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lib import outputs
from lib.fingerprints import fingerprint_code, fingerprint_dataset
from lib.run_config import REMEDY, validate_same_config
from proposal_jax.data.annotations import Annotation
from proposal_jax.errors import InputError, format_error
from proposal_jax.evaluation.metrics import Evaluation, concatenate_evaluations
from proposal_jax.utils import files
from proposal_jax.utils.markdown import Row, format_markdown_table
from proposal_jax.utils.progress import Progress, no_progress

_ARRAY_FIELDS = [field.name for field in dataclasses.fields(Evaluation) if field.name != "protocol"]
_TABLES_FILE = "tables.md"
IMAGES_PER_PART = 100


class PartResult(NamedTuple):
    """The result of one part of a study. `measurements` holds any JSON-serializable values."""

    evaluations: Mapping[str, Evaluation] = {}
    measurements: Mapping[str, Any] = {}


def _read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.load(file) as archive:
        return json.loads(archive["header"].item())


_PART_KIND = files.OutputKind(
    "a saved part of a study",
    lambda path: {"about", "protocols", "figures"} <= _read_header(path).keys(),
)


@dataclasses.dataclass(frozen=True)
class Workdir:
    """A study's output directory. With `overwrite`, every part is recomputed.

    `code_fingerprint` is computed once, so an edit during a run cannot mislabel its results.
    """

    directory: Path
    overwrite: bool = False
    code_fingerprint: int = dataclasses.field(default_factory=fingerprint_code)

    def get_or_compute(
        self, name: str, config: Mapping[str, Any], compute: Callable[[], PartResult]
    ) -> PartResult:
        """Returns the cached part `name`, or calls `compute` if this code has not cached it.

        Raises:
            InputError: if the part was cached with another `config`, and `overwrite` is not set.
        """
        path = self.directory / f"{name}.npz"
        files.validate_output_path(path, _PART_KIND, overwrite=True)
        if path.exists() and not self.overwrite:
            header = _read_header(path)
            if "code" not in header:
                raise InputError(f"{path}: is from an earlier release; {REMEDY}")
            validate_same_config(path, header["about"], config)
            if header["code"] == self.code_fingerprint:
                return _read_part(path, header)
        self.directory.mkdir(parents=True, exist_ok=True)
        result = compute()
        _write_part(path, {"about": config, "code": self.code_fingerprint}, result)
        return result

    def compute_in_parts(
        self,
        name: str,
        config: Mapping[str, Any],
        dataset: Sequence[Annotation],
        compute: Callable[[Sequence[Annotation]], PartResult],
        part_size: int = IMAGES_PER_PART,
        progress: Progress = no_progress,
    ) -> list[PartResult]:
        """Returns `get_or_compute` of every `part_size` images, so a longer `dataset` resumes."""

        def get_part(start: int) -> PartResult:
            images = dataset[start : start + part_size]
            return self.get_or_compute(
                f"{name}{start}-{start + len(images)}",
                {**config, "data": fingerprint_dataset(images)},
                functools.partial(compute, images),
            )

        starts = range(0, len(dataset), part_size)
        return list(map(get_part, progress(starts, f"Parts of {part_size} images", len(starts))))

    def validate_report(self, figure_names: Iterable[str]) -> None:
        """Rejects paths that `write_report` must not replace. Call it before computing parts."""
        tables_path = self.directory / _TABLES_FILE
        files.validate_output_path(tables_path, outputs.TABLES_KIND, overwrite=True)
        for name in figure_names:
            figure_path = self.directory / f"{name}.png"
            files.validate_output_path(figure_path, outputs.PLOT_KIND, overwrite=True)

    def write_report(
        self, tables: Mapping[str, Sequence[Row]], figures: Mapping[str, Figure], note: str = ""
    ) -> str:
        """Writes each figure and `tables.md`, and returns its text: `note`, then the tables."""
        self.validate_report(figures)
        for name, figure in figures.items():
            outputs.write_plot(self.directory / f"{name}.png", figure)
        paragraphs = [note]
        for title, rows in tables.items():
            paragraphs += [title, format_markdown_table(rows)]
        text = outputs.join_paragraphs(*paragraphs)
        outputs.write_tables(self.directory / _TABLES_FILE, text)
        return text


def concatenate_parts(parts: Sequence[PartResult]) -> dict[str, Evaluation]:
    """Returns the evaluations of the whole data set, from the result of `compute_in_parts`."""
    return {
        name: concatenate_evaluations([part.evaluations[name] for part in parts])
        for name in parts[0].evaluations
    }


def _write_part(path: Path, header: dict[str, Any], result: PartResult) -> None:
    protocols = {name: evaluation.protocol for name, evaluation in result.evaluations.items()}
    header = header | {"protocols": protocols, "figures": result.measurements}
    arrays: dict[str, Any] = {
        f"{field}{index}": getattr(evaluation, field)
        for index, evaluation in enumerate(result.evaluations.values())
        for field in _ARRAY_FIELDS
    }
    with files.write_atomically(path) as staged_path:
        np.savez_compressed(staged_path, header=json.dumps(header), **arrays)


def _read_part(path: Path, header: Mapping[str, Any]) -> PartResult:
    try:
        with np.load(path) as archive:
            evaluations = {
                name: Evaluation(
                    protocol=protocol,
                    **{field: archive[f"{field}{index}"] for field in _ARRAY_FIELDS},
                )
                for index, (name, protocol) in enumerate(header["protocols"].items())
            }
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot read cached results: {format_error(error)}") from error
    return PartResult(evaluations, header["figures"])
