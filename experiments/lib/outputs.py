"""Writes the scripts' reports. Each is recognized by its content before it is replaced."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from proposal_jax.utils import files

_PLOT_SOFTWARE = "proposal_jax plot"
_TABLES_HEADER = b"<!-- Tables written by proposal_jax. The next run replaces this file. -->\n"


def _is_plot(path: Path) -> bool:
    with Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _PLOT_SOFTWARE


PLOT_KIND = files.OutputKind("a plot written by proposal_jax", _is_plot)
TABLES_KIND = files.OutputKind(
    "a file of tables written by proposal_jax",
    lambda path: files.read_header(path, len(_TABLES_HEADER)) == _TABLES_HEADER,
)


def define_json_kind(description: str, keys: Iterable[str]) -> files.OutputKind:
    """Returns the kind of a JSON object that has all of `keys`."""
    required_keys = set(keys)
    return files.OutputKind(
        description, lambda path: required_keys <= json.loads(path.read_bytes()).keys()
    )


def join_paragraphs(*paragraphs: str) -> str:
    """Returns the non-empty `paragraphs`, separated by blank lines."""
    return "\n\n".join(filter(None, paragraphs))


def write_json(path: files.PathLike, content: Mapping[str, Any]) -> None:
    """Writes `content` atomically."""
    with files.write_atomically(path) as staged_path:
        staged_path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_plot(path: Path, figure: Figure) -> None:
    """Writes `figure` atomically, as a PNG of the kind `PLOT_KIND`."""
    with files.write_atomically(path) as staged_path:
        figure.savefig(staged_path, format="png", metadata={"Software": _PLOT_SOFTWARE})


def write_tables(path: Path, text: str) -> None:
    """Writes the Markdown `text` atomically, as a file of the kind `TABLES_KIND`."""
    with files.write_atomically(path) as staged_path:
        staged_path.write_bytes(_TABLES_HEADER + f"\n{text}\n".encode())
