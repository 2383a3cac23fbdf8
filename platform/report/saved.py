"""Reading what the jobs saved in a folder. Every file is optional."""

import json
import math
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.config.schemes import GLIOMA
from omtseg.config.task import Task
from omtseg.errors import InputError
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import CASE_TABLE, decode_csv, is_case_table

Row = dict[str, str]

STATUS_FORMAT = 1
_TABLES = ("summary", "comparison", "differences", "scores", "cases", "validation", "trials", "history")


@dataclass(frozen=True)
class Saved:
    """`tables` holds the rows of each known CSV file by its stem. `unreadable` says what had to be left out.

    `task` is the one that the job recorded, and otherwise BraTS's three tissues.
    """

    status: dict[str, Any]
    task: Task
    tables: dict[str, list[Row]]
    best_yaml: str
    unreadable: list[str]


def read_saved(folder: str) -> Saved:
    """Only what omtseg wrote counts as a result. A damaged or edited file costs the report only its own section."""
    status: dict[str, Any] = {}
    tables: dict[str, list[Row]] = {stem: [] for stem in _TABLES}
    task = GLIOMA
    best_yaml, unreadable, found = "", [], False
    for name in ("status.json", "best.yaml", *(f"{stem}.csv" for stem in _TABLES)):
        if not storage.exists(storage.join(folder, name)):
            continue
        try:
            content = _read_result(folder, name)
            found = found or content is not None
            if content is None:
                unreadable.append(f"{name} is left out: omtseg did not write it, or it has been changed since.")
            elif name == "status.json":
                status = dict(json.loads(content))
                task = Task.model_validate(status.get("task") or GLIOMA)
            elif name == "best.yaml":
                best_yaml = content.decode()
            else:
                tables[name.removesuffix(".csv")] = decode_csv(content, name)
        except (OSError, TypeError, ValueError) as error:
            unreadable.append(f"{name} could not be read and is left out: {error}")
    if not found:
        remedy = "Give the output folder of train, predict, evaluate or tune."
        raise InputError(" ".join([f"{folder} holds no results.", *unreadable, remedy]))
    if status.get("format", STATUS_FORMAT) != STATUS_FORMAT:
        raise InputError(
            f"{storage.join(folder, 'status.json')} has format {status['format']}, and this version reads format "
            f"{STATUS_FORMAT}. Upgrade omtseg."
        )
    return Saved(status=status, task=task, tables=tables, best_yaml=best_yaml, unreadable=unreadable)


def _read_result(folder: str, name: str) -> bytes | None:
    if name != CASE_TABLE:
        return OutputFolder(folder).read(name)
    content = storage.read_bytes(storage.join(folder, name))
    return content if is_case_table(content) else None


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
