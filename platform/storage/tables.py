"""CSV tables that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omtseg import storage
from omtseg.errors import InputError

CASE_TABLE = "cases.csv"
# An apostrophe makes a cell text. Cells that already start with one are marked too, so that reading undoes it exactly.
_ACTIVE = re.compile(r"\s*[=+\-@]|['\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]?\d+)?", re.ASCII)


def write_csv(path: str, rows: Sequence[Mapping[str, Any]], columns: Iterable[str] | None = None) -> None:
    """Replace the file, whoever wrote it. Results go through `OutputFolder.write_csv`, which asks first."""
    storage.write_bytes(path, encode_csv(rows, columns))


def encode_csv(rows: Sequence[Mapping[str, Any]], columns: Iterable[str] | None = None) -> bytes:
    """A table of `columns` (by default every key, in order of appearance). None and absent values are empty cells."""
    names = list(dict.fromkeys(key for row in rows for key in row) if columns is None else columns)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, names))
    writer.writerows([_as_text(row.get(name)) for name in names] for row in rows)
    return text.getvalue().encode(errors="surrogateescape")


def read_csv(path: str) -> list[dict[str, str]]:
    """The rows that `write_csv` was given, as strings."""
    return decode_csv(storage.read_bytes(path), path)


def decode_csv(content: bytes, path: str) -> list[dict[str, str]]:
    text = content.decode("utf-8-sig", errors="surrogateescape")
    try:
        lines = [
            [cell.removeprefix("'") for cell in line] for line in csv.reader(io.StringIO(text, newline="")) if line
        ]
        return [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]
    except (csv.Error, ValueError):
        raise InputError(f"{path} is damaged: its rows do not match its header. Restore it or delete it.") from None


def is_case_table(content: bytes) -> bool:
    """Whether this is a cases.csv of `predict`, to which users may add columns, and not, say, a manifest."""
    header = content.partition(b"\n")[0].decode("utf-8-sig", errors="replace").rstrip("\r")
    try:
        columns = next(csv.reader([header]), [])
    except csv.Error:
        return False
    return {"case", "status", "review", "model"} <= set(columns) and len(set(columns)) == len(columns)


def _as_text(value: object) -> str:
    cell = "" if value is None else str(value)
    return f"'{cell}" if _ACTIVE.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
