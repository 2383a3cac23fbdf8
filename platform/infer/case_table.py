"""cases.csv: a row for each case in a folder of results, kept by every `predict` or `measure` that writes there.

Users may add columns. `.omtseg/sources.json` says where each row's case came from, which tells a case that has left
its data set from one that belongs to another. `.omtseg/volumes.json` lists the columns that hold the regions' volumes,
which tells them from a user's own. In memory a row also carries its rows of lesions.csv, so that they share its fate.
"""

import json
import os
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Any

from omtseg import storage
from omtseg.config.schemes import GLIOMA
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import volume_column
from omtseg.data.mask_notes import peek_note
from omtseg.errors import InputError
from omtseg.infer.follow_up import VISIT_COLUMNS, change_columns, changes_by_case
from omtseg.infer.lesion_table import LESION_ROWS, REMEDY, LesionTable, append_removed, merged_lesions
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import RECORDS, locked
from omtseg.storage.tables import CASE_TABLE, decode_csv, is_case_table, write_csv

Row = dict[str, Any]

_BEFORE_VOLUMES = ("case", "review_reason", "review", "status", "message", *VISIT_COLUMNS, "doubt")
_ET_REMOVED = "et_removed_ml"
NOT_REGIONS = ("removed_ml", _ET_REMOVED)  # although they are volumes
_AFTER_VOLUMES = (
    "lesions",
    "sequences",
    "not_assessed",
    "preparation",
    "agreement",
    "removed_pieces",
    *NOT_REGIONS,
    "folds",
    "mass_error",
    "enlarged_ratio",
    "labels",
    "trained_on",
    "validated_on",
    "model",
    "seconds",
)
_GLIOMA_VOLUMES = tuple(map(volume_column, GLIOMA.region_names))
# Those of a model of BraTS's three regions. Other regions take the place of their volumes.
COLUMNS = (*_BEFORE_VOLUMES, *_GLIOMA_VOLUMES, *_AFTER_VOLUMES)
REMOVED_TABLE = "removed_cases.csv"
SAVE_SECONDS = 30.0
_SMALL_TABLE_ROWS = 1000
_SOURCES = "sources.json"


@dataclass(frozen=True)
class Source:
    """Where a row's case came from. A row from before sources were kept has no `data`."""

    data: str | None = None  # the DATA argument
    scan: str | None = None  # the path of its first scan
    input: str | None = None  # its content key
    mask_digest: str | None = None  # of the file that the row describes
    # The row that stood before this case failed, and its source. It may be another data set's case of this name.
    displaced: tuple[Row, dict[str, Any]] | None = None
    # The patient and the time point that the data set gives. A cell that differs from this was typed by a user.
    visit: dict[str, str] = field(default_factory=dict, hash=False)
    private: bool = False  # whether `data` and `scan` are hashed

    def without_paths(self) -> "Source":
        """For DICOM, whose folders and zip files are often named after the patient."""
        return replace(self, data=key_of(self.data), scan=None, private=True)


def mask_path(out: str, case: str) -> str:
    return storage.join(out, f"{case}.nii.gz")


def read_rows(out: str) -> list[Row]:
    """The rows of OUT/cases.csv, if there is one. A table that `predict` did not write is refused."""
    path = storage.join(out, CASE_TABLE)
    try:
        content = storage.read_bytes(path)
    except FileNotFoundError:
        return []
    if not content and storage.exists(storage.join(out, RECORDS, _SOURCES)):
        return []  # ours, emptied: the rows come back from their masks
    if not is_case_table(content):
        raise InputError(f"{path} does not have the columns that omtseg writes, each once. {REMEDY}")
    try:
        return decode_csv(content, path)
    except InputError as error:
        raise InputError(f"{error} {REMEDY}") from None


def rows_by_case(folder: str) -> dict[str, Row]:
    """What the cases.csv of `predict` says of each mask in its folder. Any other folder or file says nothing."""
    try:
        return {row["case"]: row for row in read_rows(folder)}
    except storage.OutageError:
        raise
    except InputError:
        return {}


class CaseTable:
    """One command's changes to the table. Each `save` merges them into what other commands have saved meanwhile."""

    def __init__(self, out: str) -> None:
        self.out = out
        self._unsaved: dict[str, tuple[Row, Source]] = {}
        self._sources_path = storage.join(out, RECORDS, _SOURCES)
        self._volumes_path = storage.join(out, RECORDS, "volumes.json")
        self.rows_at_start = {row["case"]: row for row in self._read(self._volume_columns())[0]}
        self._sources_at_start = self._sources()
        self._taken_over: set[str] = set()
        self._saved_rows, self._saved_at_s = len(self.rows_at_start), time.monotonic()

    def add(self, row: Row, source: Source, *, replaced_another_case: bool = False) -> None:
        """`replaced_another_case` is what the mask that was overwritten said, for a row that has no source."""
        self._unsaved[row["case"]] = row, source
        if replaced_another_case:
            self._taken_over.add(row["case"])

    def standing_row(self, case: str) -> Row | None:
        """The case's row as it was before this command, and before any failure."""
        return _standing(self.rows_at_start.get(case, {}), self._sources_at_start.get(case, Source()))[0] or None

    def save_if_due(self) -> None:
        """A save writes every row. A large table waits for half as many again, so that all saves take linear time."""
        is_worth_it = self._saved_rows <= _SMALL_TABLE_ROWS or 2 * len(self._unsaved) >= self._saved_rows
        if is_worth_it and time.monotonic() - self._saved_at_s > SAVE_SECONDS:
            self.save()

    def save(self, departed: Mapping[str, bool] | None = None) -> None:
        """Write the added rows, and take out those of `departed`, which says for each whether its mask remains."""
        path = storage.join(self.out, CASE_TABLE)
        with locked(path):
            recorded, sources = self._volume_columns(), self._sources()
            saved, lesions = self._read(recorded)
            added = (column for row, _ in self._unsaved.values() for column in row if column.endswith("_ml"))
            earlier_volumes = recorded if saved else []
            volumes = [column for column in dict.fromkeys([*earlier_volumes, *added]) if column not in NOT_REGIONS]
            volumes = volumes or list(_GLIOMA_VOLUMES)  # every case has failed so far
            own = (*_BEFORE_VOLUMES, *volumes, *_AFTER_VOLUMES, LESION_ROWS)
            users = [column for column in (saved[0] if saved else ()) if column not in own]
            results = [column for column in own if column not in VISIT_COLUMNS]
            rows = {row["case"]: row for row in saved}
            removed = [row for row in saved if rows[row["case"]] is not row]  # a user's second row for one case
            for row, source in self._unsaved.values():
                removed += self._merge(rows, sources, row, source, own_columns=results)
            for case, has_mask in (departed or {}).items():
                if case not in rows or _filled(rows[case]) != _filled(self.rows_at_start.get(case, {})):
                    continue
                row, source = rows.pop(case), sources.pop(case, Source())
                if source.displaced and has_mask and _is_elsewhere(Source(**source.displaced[1]), source):
                    rows[case], sources[case] = row | source.displaced[0], Source(**source.displaced[1])
                elif has_mask or _has_users_cells(row, source, results):
                    removed.append(_standing(row, source)[0] or row)
            append_removed(self.out, REMOVED_TABLE, [_without(row, [LESION_ROWS]) for row in removed])
            # The records go first: a column that they did not list would pass for a user's.
            if volumes != recorded:
                storage.write_bytes(self._volumes_path, json.dumps(volumes).encode())
            in_order = [rows[case] for case in sorted(rows)]
            in_use = _volumes_in_use(in_order, volumes)
            lesions.replace(in_order, in_use, [*recorded, *volumes])
            changes = changes_by_case(in_order, in_use)
            columns = [*_columns(in_order, [*in_use, *(change_columns(in_use) if changes else ())]), *users]
            write_csv(path, [row | changes.get(row["case"], {}) for row in in_order], columns)
            kept = {case: vars(source) for case, source in sources.items() if case in rows}
            storage.write_bytes(self._sources_path, json.dumps(kept).encode())
        self._unsaved.clear()
        self._saved_rows, self._saved_at_s = len(rows), time.monotonic()

    def departed(self, data: str, current: Mapping[str, Source], like: CaseFiles | None) -> dict[str, bool]:
        """The cases whose rows no longer belong, given the `current` cases of `data`, and whether each has a mask.

        `like` is any one of the current cases.
        """
        others = {case: row for case, row in self.rows_at_start.items() if case not in current}
        if not others:
            return {}
        sources, with_mask = self._sources(), self._with_mask(others)
        names = data, key_of(data)
        scans = {source.scan for source in current.values()} - {None}
        inputs = {source.input for source in current.values()} - {None}
        # Where the data set lay before, if it has moved.
        earlier_data = {earlier.data for earlier in self._sources_at_start.values() if earlier.input in inputs}

        def has_departed(case: str) -> bool:
            source = sources.get(case, Source())
            if case not in with_mask and (others[case]["status"] != "failed" or source.data is None):
                return True
            if source.data is None:
                return self._left_before_sources(case, data, inputs, like)
            if source.data in names or source.scan in scans:
                return True
            if source.private:
                return False
            place = source.scan or source.data
            # Only these are asked for, since another data set may be out of reach for now.
            suspect = place.startswith(f"{data.rstrip('/')}/") or source.data in earlier_data
            with suppress(storage.StorageError):
                return suspect and not storage.exists(place)
            return False

        with ThreadPoolExecutor(16) as threads:  # On S3 the time is all latency.
            gone = list(threads.map(has_departed, others))
        return {case: case in with_mask for case in compress(others, gone)}

    def departed_from(self, data: str, current: Collection[str]) -> list[str]:
        """The cases that came from `data` before, and are not among its `current` ones."""
        names = data, key_of(data)
        return [case for case, source in self._sources_at_start.items() if source.data in names and case not in current]

    def _read(self, volumes: Sequence[str]) -> tuple[list[Row], LesionTable]:
        """The saved rows with their lesions, and without the changes over time, which every save works out anew."""
        rows, lesions = read_rows(self.out), LesionTable(self.out)
        derived = change_columns(volumes)
        for row in rows:
            for column in derived:
                row.pop(column, None)
            row[LESION_ROWS] = lesions.by_case.get(row["case"])
        return rows, lesions

    def _merge(
        self, rows: dict[str, Row], sources: dict[str, Source], row: Row, source: Source, *, own_columns: Sequence[str]
    ) -> list[Row]:
        """Put in one row. Returns the row of another case that it replaces, if that holds a user's cells."""
        case = row["case"]
        before = rows.get(case, {})
        last = sources.get(case, Source())
        stood, earlier = _standing(before, last)
        same_scans = row.get("reused") or (source.input is not None and source.input == earlier.input)
        removed = []
        if row["status"] == "failed":
            ours = {column: stood.get(column) for column in own_columns}
            source = replace(source, displaced=(ours, asdict(earlier)), visit=last.visit) if stood else source
            row = _without(row, ["lesions", LESION_ROWS])
        elif stood and (earlier.mask_digest == source.mask_digest or (same_scans and _is_same_prediction(stood, row))):
            # The saved row already describes this mask, and may hold a user's changes.
            lesions = merged_lesions(stood.get(LESION_ROWS), row.get(LESION_ROWS))
            row = stood | {LESION_ROWS: lesions, "lesions": stood.get("lesions") or row.get("lesions")}
        elif _filled(before) != _filled(self.rows_at_start.get(case, {})) and not self._is_current(case, source):
            return []  # another command has since replaced the mask, and saved its row
        elif stood and (_are_other_scans(earlier, source) if earlier.scan else case in self._taken_over):
            removed = [stood] if _has_users_cells(stood, earlier, own_columns) else []
            before = {}
        if before and last.visit.get("time_point") and not source.visit.get("time_point"):
            source = replace(source, visit=last.visit)  # one case alone says less than its data set did
        typed = _typed_visit(before, last)
        rows[case] = before | {column: row.get(column) for column in own_columns} | source.visit | typed
        sources[case] = source
        return removed

    def _is_current(self, case: str, source: Source) -> bool:
        with suppress(FileNotFoundError):
            return storage.digest(mask_path(self.out, case)) == source.mask_digest
        return False

    def _sources(self) -> dict[str, Source]:
        """Without the file, or with a damaged one, rows only count as older than it."""
        try:
            content = storage.read_bytes(self._sources_path)
        except FileNotFoundError:
            return {}
        try:
            return {case: Source(**source) for case, source in json.loads(content).items()}
        except (ValueError, TypeError, AttributeError):
            return {}

    def _volume_columns(self) -> list[str]:
        """A table without the record has BraTS's regions."""
        try:
            content = storage.read_bytes(self._volumes_path)
        except FileNotFoundError:
            return list(_GLIOMA_VOLUMES)
        try:
            return list(map(str, json.loads(content)))
        except (ValueError, TypeError):
            return list(_GLIOMA_VOLUMES)

    def _with_mask(self, cases: Collection[str]) -> set[str]:
        # One listing is far quicker than a request for each case.
        exists = storage.list_files(self.out).__contains__ if storage.is_remote(self.out) else os.path.exists
        return {case for case in cases if exists(mask_path(self.out, case))}

    def _left_before_sources(
        self, case: str, data: str, inputs: Collection[str | None], like: CaseFiles | None
    ) -> bool:
        """Whether a row with no source is of a case that was renamed, or that lay in `data` as the case `like` does."""
        note = peek_note(mask_path(self.out, case))
        if note.get("input") in inputs:
            return True
        if like is None:
            return False
        paths = [data + path.removeprefix(data).replace(f"/{like.name}", f"/{case}") for path in like.scan_paths]
        return note.get("source") == key_of(paths)


def _standing(row: Row, source: Source) -> tuple[Row, Source]:
    """The case's last row that had not failed, with the user's present cells, and its source. It may be empty."""
    if not row or row["status"] != "failed":
        return row, source
    if source.displaced:
        return row | source.displaced[0], Source(**source.displaced[1])
    return {}, Source()


def _is_same_prediction(saved: Row, row: Row) -> bool:
    """Whether two rows of the same scans are of one result, although its file may have been written again."""
    return all(str(saved.get(column)) == str(row.get(column)) for column in ("model", "labels", "doubt"))


def _are_other_scans(one: Source, other: Source) -> bool:
    """Scans that have only changed, or only moved, are still the same case's."""
    return one.input != other.input and storage.parent(one.scan or "") != storage.parent(other.scan or "")


def _is_elsewhere(one: Source, other: Source) -> bool:
    return one.data != other.data if one.private or other.private else one.scan != other.scan


def _typed_visit(row: Row, source: Source) -> Row:
    return {
        column: row[column] for column in VISIT_COLUMNS if row.get(column) not in (None, "", source.visit.get(column))
    }


def _has_users_cells(row: Row, source: Source, own_columns: Sequence[str]) -> bool:
    return bool(_typed_visit(row, source)) or any(_without(row, [*own_columns, *VISIT_COLUMNS]).values())


def _without(row: Row, columns: Collection[str]) -> Row:
    return {column: cell for column, cell in row.items() if column not in columns}


def _filled(row: Row) -> Row:
    """What a saved row says, whichever columns other rows have brought to the table."""
    return {column: cell for column, cell in row.items() if cell and column != LESION_ROWS}


def _volumes_in_use(rows: Collection[Row], volumes: Sequence[str]) -> list[str]:
    """Those of the regions that some row has, or has not assessed."""
    cells = {str(row.get("not_assessed") or "") for row in rows}
    not_assessed = {volume_column(region) for cell in cells for region in cell.split(", ")}

    def is_in_use(column: str) -> bool:
        return column in not_assessed or any(row.get(column) not in (None, "") for row in rows)

    return list(filter(is_in_use, volumes)) or list(volumes)


def _columns(rows: Collection[Row], volumes: Sequence[str]) -> list[str]:
    has_et = volume_column("ET") in volumes or any(
        row.get(_ET_REMOVED) not in (None, "", 0, "0", "0.0") for row in rows
    )
    return [*_BEFORE_VOLUMES, *volumes, *(column for column in _AFTER_VOLUMES if has_et or column != _ET_REMOVED)]
