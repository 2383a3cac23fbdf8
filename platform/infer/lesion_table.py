"""lesions.csv: a row for each connected piece of each mask that cases.csv describes. Users may add columns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omtseg import storage
from omtseg.errors import InputError
from omtseg.infer.follow_up import VISIT_COLUMNS
from omtseg.storage.outputs import RECORDS, OutputFolder
from omtseg.storage.tables import decode_csv, write_csv

Row = dict[str, Any]

LESION_TABLE = "lesions.csv"
REMOVED_LESIONS = "removed_lesions.csv"
LESION_ROWS = "lesion_rows"  # the key under which a case's row carries its lesions'
REMEDY = (
    "If a spreadsheet has changed it, save it as CSV UTF-8 with commas. Or move it away, and the rows of the cases "
    "that you run come back from their masks; or choose another OUT."
)
_OF_THE_CASE = ("case", *VISIT_COLUMNS)
_AFTER_VOLUMES = (
    *("longest_mm", "rano_long_mm", "rano_short_mm", "rano_product_mm2", "rano_measurable"),
    *("side", "position", "x_mm", "y_mm", "z_mm", "confidence"),
)


def is_lesion_table(content: bytes) -> bool:
    """Whether omtseg wrote this lesions.csv, whatever columns have been added since."""
    columns = content.partition(b"\n")[0].decode("utf-8-sig", errors="replace").strip().replace('"', "").split(",")
    return all(columns.count(column) == 1 for column in ("case", "lesion", "longest_mm"))


def append_removed(out: str, name: str, rows: Sequence[Row]) -> None:
    if rows:
        outputs = OutputFolder(out)
        outputs.write_csv(name, [*decode_csv(outputs.read(name) or b"", name), *rows])


class LesionTable:
    """The file as it now is. `by_case` holds its rows, without the cells that they repeat from cases.csv."""

    def __init__(self, out: str) -> None:
        self.out, self.path = out, storage.join(out, LESION_TABLE)
        self.by_case: dict[str, list[Row]] = defaultdict(list)
        rows = self._read()
        self._columns = list(rows[0]) if rows else []
        for row in rows:
            self.by_case[row["case"]].append({key: cell for key, cell in row.items() if key not in _OF_THE_CASE})

    def replace(self, cases: Iterable[Row], volumes: Sequence[str], earlier_volumes: Sequence[str]) -> None:
        """Write the lesions of `cases`. A row that leaves is kept in removed_lesions.csv if it has a user's cells."""
        own = [*_OF_THE_CASE, "lesion", *volumes, *_AFTER_VOLUMES]
        users = [column for column in self._columns if column not in (*own, *earlier_volumes)]
        rows, kept = [], set()
        for case in cases:
            of_the_case = {column: case.get(column) for column in _OF_THE_CASE}
            for lesion in case.get(LESION_ROWS) or ():
                rows.append(lesion | of_the_case)
                kept.add(id(lesion))
        saved = ((case, row) for case, own_rows in self.by_case.items() for row in own_rows)
        removed = [{"case": case} | row for case, row in saved if id(row) not in kept and any(map(row.get, users))]
        append_removed(self.out, REMOVED_LESIONS, removed)
        write_csv(self.path, rows, [*own, *users])

    def _read(self) -> list[Row]:
        try:
            content = storage.read_bytes(self.path)
        except FileNotFoundError:
            return []
        if not content and storage.exists(storage.join(self.out, RECORDS)):
            return []  # ours, emptied
        if not is_lesion_table(content):
            raise InputError(f"{self.path} does not have the columns that omtseg writes, each once. {REMEDY}")
        try:
            return decode_csv(content, self.path)
        except InputError as error:
            raise InputError(f"{error} {REMEDY}") from None


def merged_lesions(saved: Iterable[Row] | None, measured: Iterable[Mapping[str, Any]] | None) -> list[Row]:
    """Two accounts of one mask's lesions: the saved rows, which may hold a user's cells, and any that they lack."""
    rows = list(saved or ())
    numbers = {str(row["lesion"]) for row in rows}
    rows += [dict(row) for row in measured or () if str(row["lesion"]) not in numbers]
    return sorted(rows, key=lambda row: str(row["lesion"]).zfill(9))
