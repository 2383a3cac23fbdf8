"""What a page is made of: headline figures, and sections that hold a table, a text or any template's output."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from omtseg.report import charts
from omtseg.report.columns import meaning_of
from omtseg.report.saved import Row, is_flagged, number

TEMPLATES = Path(__file__).with_name("templates")
# Cells of these columns are names, even where they look like numbers.
_NAMES = ("case", "trial", "model", "region", "labels", "patient", "time_point", "group")
_STYLES = {
    ("_ml",): ".2f",
    ("_ml_change",): "+.2f",
    ("_percent_change",): "+.1f",
    ("_mm", "seconds", "minutes"): ".1f",
    ("_mm2",): ".0f",
}


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Section:
    """`key` is its anchor, and `title` also names it in the page's list of contents."""

    key: str
    title: str
    caption: str
    html: Markup


@dataclass(frozen=True)
class _Column:
    name: str
    meaning: str
    kind: str  # number, sentence or name
    cells: list[tuple[str, str]]  # each as shown, and its exact value where rounding has changed that


def render(template: str, /, **values: Any) -> Markup:
    """Fill a file of `templates/`. Every value is escaped, unless it is `Markup`."""
    return Markup(_environment().get_template(template).render(values))


def text(key: str, title: str, caption: str, body: str, *, code: bool = False) -> Section:
    """A paragraph or, as `code`, a file's text to copy."""
    return Section(key, title, caption, Markup('<pre class="scroll">{}</pre>' if code else "<p>{}</p>").format(body))


def table(
    key: str,
    title: str,
    caption: str,
    rows: Sequence[Row],
    *,
    meanings: Mapping[str, str] | None = None,
    settings: Collection[str] = (),
    anchors: Mapping[str, str] | None = None,
) -> Section:
    """A table that sorts, filters and explains its columns. Blank columns are dropped, and numbers are rounded.

    Args:
        meanings: of the columns that `columns.py` does not know, or that mean something else here.
        settings: columns whose numbers keep four figures, whatever their size.
        anchors: where each case's name links to.
    """
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]
    columns = [_column(name, rows, (meanings or {}).get(name), is_setting=name in settings) for name in names]
    lines = [
        ((anchors or {}).get(row.get("case", "")), _needs_attention(row), cells)
        for row, cells in zip(rows, zip(*(column.cells for column in columns), strict=True), strict=False)
    ]
    return Section(key, title, caption, render("table.html", key=key, title=title, columns=columns, lines=lines))


def interval(row: Row, prefix: str = "") -> str:
    """The columns `low` and `high` as words, if they are filled."""
    low, high = number(row.get("low")), number(row.get("high"))
    return "" if low is None or high is None else f"{prefix}{low:.3f} to {high:.3f}"


def _needs_attention(row: Row) -> bool:
    return row.get("status") in ("failed", "missing") or is_flagged(row)


def _column(name: str, rows: Sequence[Row], meaning: str | None, *, is_setting: bool) -> _Column:
    cells = [row.get(name) or "" for row in rows]
    filled, meaning = list(filter(None, cells)), meaning or meaning_of(name, cells)
    values = [value for cell in filled if (value := number(cell)) is not None]
    if name in _NAMES or len(values) < len(filled):
        is_sentence = any(len(cell) > 28 and " " in cell for cell in filled)
        return _Column(name, meaning, "sentence" if is_sentence else "name", [(cell, "") for cell in cells])
    if all(cell.lstrip("-").isdigit() for cell in filled):
        return _Column(name, meaning, "number", [(cell, "") for cell in cells])
    style = ".4g" if is_setting else _style(name, max(map(abs, values)))
    return _Column(name, meaning, "number", [_rounded(float(cell), style) if cell else ("", "") for cell in cells])


def _style(name: str, largest: float) -> str:
    if "hd95" in name:
        return ".1f"
    by_size = ".2g" if 0 < largest < 0.01 else ".3f"
    return next((style for endings, style in _STYLES.items() if name.endswith(endings)), by_size)


def _rounded(value: float, style: str) -> tuple[str, str]:
    shown = format(value, style)
    if value and not float(shown):  # a small piece must not look like none
        shown = format(value, ".1g")
    return shown, "" if float(shown) == value else repr(value)


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals["plot"] = charts
    return environment
