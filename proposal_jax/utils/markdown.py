"""Formats tables as Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]


def format_markdown_table(rows: Sequence[Row]) -> str:
    """Returns `rows`, which have the same keys, as an aligned Markdown table."""
    if not rows:
        return ""
    header = list(rows[0])
    lines = [header, *([format_cell(row[key]) for key in header] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def format_cell(value: object) -> str:
    """Formats a float with three decimals below 1, and three significant digits above."""
    if isinstance(value, float):
        decimal_count = 3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0
        return f"{value:.{decimal_count}f}"
    return "-" if value is None else " ".join(str(value).split()).replace("|", r"\|")
