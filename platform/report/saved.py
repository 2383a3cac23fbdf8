"""Reading what the jobs saved in a folder. Every file is optional."""

import json
import math
from collections.abc import Callable
from typing import Any

from omtseg import storage
from omtseg.config.schemes import GLIOMA
from omtseg.config.task import Task
from omtseg.errors import InputError
from omtseg.infer.lesion_table import LESION_TABLE, is_lesion_table
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import CASE_TABLE, decode_csv, is_case_table

Row = dict[str, str]

STATUS_FORMAT = 1
# Users may add columns to these tables, so each is known by its header.
_OPEN_TO_USERS = {CASE_TABLE: is_case_table, LESION_TABLE: is_lesion_table}


class Saved:
    """A folder's results, each read when it is first asked for.

    Only what omtseg wrote counts as a result. A damaged or edited file reads as an empty one, and `unreadable` says so.
    `task` is the one that the job recorded, and otherwise BraTS's three tissues.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.unreadable: list[str] = []
        self.has_results = False
        self._decoded: dict[str, Any] = {}
        self.status, self.task = self._read("status.json", _decode_status) or ({}, GLIOMA)
        if self.status.get("format", STATUS_FORMAT) != STATUS_FORMAT:
            raise InputError(
                f"{storage.join(folder, 'status.json')} has format {self.status['format']}, and this version reads "
                f"format {STATUS_FORMAT}. Upgrade omtseg."
            )

    def rows(self, name: str) -> list[Row]:
        return self._read(name, lambda content: decode_csv(content, name)) or []

    def text(self, name: str) -> str:
        return self._read(name, bytes.decode) or ""

    def _read[Value](self, name: str, decode: Callable[[bytes], Value]) -> Value | None:
        if name not in self._decoded:
            self._decoded[name] = None
            try:
                if (content := self._content(name)) is not None:
                    self.has_results = True
                    self._decoded[name] = decode(content)
            except (OSError, TypeError, ValueError) as error:
                self.unreadable.append(f"{name} could not be read and is left out: {error}")
        value: Value | None = self._decoded[name]
        return value

    def _content(self, name: str) -> bytes | None:
        path = storage.join(self.folder, name)
        if not storage.exists(path):
            return None
        if is_ours := _OPEN_TO_USERS.get(name):
            content = table if is_ours(table := storage.read_bytes(path)) else None
        else:
            content = OutputFolder(self.folder).read(name)
        if content is None:
            self.unreadable.append(f"{name} is left out: omtseg did not write it, or it has been changed since.")
        return content


def _decode_status(content: bytes) -> tuple[dict[str, Any], Task]:
    status = dict(json.loads(content))
    is_readable = status.get("format", STATUS_FORMAT) == STATUS_FORMAT
    return status, Task.model_validate((is_readable and status.get("task")) or GLIOMA)


def number(cell: str | None) -> float | None:
    """A cell's value, or None when it is blank, text or not finite."""
    try:
        value = float(cell or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_flagged(row: Row) -> bool:
    """Whether a row of cases.csv asks for a review. A spreadsheet saves True as TRUE."""
    return row.get("review", "").casefold() == "true"


def numbers(rows: list[Row], column: str) -> list[float]:
    """The values that a column holds."""
    return [value for row in rows if (value := number(row.get(column))) is not None]


def grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    """Rows by their cell in a column, in order of first appearance."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.get(column) or "", []).append(row)
    return groups
