"""Reading what the jobs saved in a folder. Every file is optional."""

import math
from dataclasses import dataclass
from typing import Any

from omtseg.data import storage
from omtseg.data.tables import read_csv
from omtseg.errors import InputError

Row = dict[str, str]

STATUS_FORMAT = 1
_TABLES = ("summary", "comparison", "differences", "scores", "cases", "validation", "trials", "history")


@dataclass(frozen=True)
class Saved:
    """`tables` holds the rows of each known CSV file by its stem. `unreadable` says what had to be left out."""

    status: dict[str, Any]
    tables: dict[str, list[Row]]
    best_yaml: str
    unreadable: list[str]


def read_saved(folder: str) -> Saved:
    """A damaged file costs the report only its own section."""
    status: dict[str, Any] = {}
    tables: dict[str, list[Row]] = {stem: [] for stem in _TABLES}
    best_yaml, unreadable = "", []
    names = ("status.json", "best.yaml", *(f"{stem}.csv" for stem in _TABLES))
    present = [name for name in names if storage.exists(storage.join(folder, name))]
    if not present:
        raise InputError(f"{folder} holds no results. Give the output folder of train, predict, evaluate or tune.")
    for name in present:
        path = storage.join(folder, name)
        try:
            if name == "status.json":
                status = dict(storage.read_json(path))
            elif name == "best.yaml":
                best_yaml = storage.read_bytes(path).decode()
            else:
                tables[name.removesuffix(".csv")] = read_csv(path)
        except (OSError, TypeError, ValueError) as error:
            unreadable.append(f"{name} could not be read and is left out: {error}")
    if status.get("format", STATUS_FORMAT) != STATUS_FORMAT:
        raise InputError(
            f"{storage.join(folder, 'status.json')} has format {status['format']}, and this version reads format "
            f"{STATUS_FORMAT}. Upgrade omtseg."
        )
    return Saved(status, tables, best_yaml, unreadable)


def number(cell: str | None) -> float | None:
    """A cell's value, or None when it is blank, text or not finite."""
    try:
        value = float(cell or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def numbers(rows: list[Row], column: str) -> list[float]:
    """The values that a column holds."""
    return [value for row in rows if (value := number(row.get(column))) is not None]


def grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    """Rows by their cell in a column, in order of first appearance."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.get(column) or "", []).append(row)
    return groups
