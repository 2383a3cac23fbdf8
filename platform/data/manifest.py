"""A CSV manifest: one row for each case, naming its files and optionally its patient, split and label scheme."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from omtseg.data import names, storage
from omtseg.data.files import MODALITIES, CaseFiles, Found, Problem
from omtseg.data.labels import check_scheme
from omtseg.errors import InputError

_MAX_BYTES = 256 << 20
_HEADER_LINES = 50
_COLUMNS = {
    "case": r"case|(case )?(id|name)",
    "patient": r"(patient|subject|participant)( ?id)?",
    "split": r"split|set|subset|partition",
    "scheme": r"(label )?scheme",
    "image": r"image|scan",
}
_FILE_COLUMNS = (*MODALITIES, "image", names.LABEL)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NOTHING = {"-", "na", "n/a", "#n/a", "nan", "none", "null"}


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]  # without the empty ones; files are absolute
    fault: str | None = None
    name: str = ""


def is_manifest(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv"))


def manifest_cases(
    path: str, scheme: str | None, order: tuple[str, ...] | None, modalities: Sequence[str], trust: bool
) -> Found:
    found = Found([], [])
    for row in _read_rows(path):
        try:
            found.cases.append(_case_files(row, scheme, order, modalities, trust))
        except InputError as error:
            found.problems.append(Problem(row.name, f"{path}, line {row.line}: {error}"))
    return found


def manifest_labels(path: str) -> dict[str, tuple[str, str | None]]:
    """Each labelled case's label file and scheme."""
    labelled = [row for row in _read_rows(path) if names.LABEL in row.cells]
    for row in labelled:
        if row.fault:
            raise InputError(f"{path}, line {row.line}: {row.fault}")
    return {row.name: (row.cells[names.LABEL], _scheme(row)) for row in labelled}


def _case_files(
    row: _Row, scheme: str | None, order: tuple[str, ...] | None, modalities: Sequence[str], trust: bool
) -> CaseFiles:
    if row.fault:
        raise InputError(row.fault)
    cells = row.cells
    available, channels = cells, None
    if "image" in cells and not cells.keys() & set(MODALITIES):
        if not order:
            raise InputError(f"give the channel order of {cells['image']}, as in --channels flair,t1,t1ce,t2.")
        available, channels = dict.fromkeys(order, cells["image"]), order
    if missing := [modality for modality in modalities if modality not in available]:
        raise InputError(f"there is no {' or '.join(missing)} file. Fill in that column, or remove the row.")
    split = cells.get("split")
    if split and split.lower() not in _SPLITS:
        raise InputError(f"'{split}' is not a split. Write train, validation or test, or leave the cell empty.")
    inferred = names.patient_of(row.name) or (row.name, "case name")
    patient, source = (_patient(cells["patient"]), "manifest") if "patient" in cells else inferred
    return CaseFiles(
        row.name,
        {modality: available[modality] for modality in modalities},
        cells.get(names.LABEL),
        scheme or _scheme(row),
        patient,
        source,
        _SPLITS[split.lower()] if split else None,
        channels,
        trust=trust,
    )


def _patient(cell: str) -> str:
    """One spelling for ids that a spreadsheet may have rewritten: 017, 17 and 17.0 are one patient."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return f"{Decimal(text).normalize():f}" if re.fullmatch(r"\d{1,20}(\.0+|(\.\d+)?e\+?\d{1,2})?", text) else text


def _scheme(row: _Row) -> str | None:
    if "scheme" in row.cells:
        return row.cells["scheme"].lower()
    label = row.cells.get(names.LABEL)
    if not label or "image" in row.cells or "labelstr" in label.lower():
        return None
    return names.implied_scheme("/".join(label.split("/")[-2:]), label)


def _read_rows(path: str) -> list[_Row]:
    columns, records = _read_table(path)
    rows = [
        _parse_row(path, line, columns, record)
        for line, record in records
        if not _is_remark(record) and _columns(record) != columns
    ]
    if not rows:
        raise InputError(f"{path} lists no cases. Add one row for each case below the header.")
    ids = [_case_id(row) for row in rows]
    repeats = Counter(ids)
    for at, (row, (folders, case)) in enumerate(zip(rows, ids, strict=True)):
        if repeats[folders, case] > 1:
            rows[at] = replace(row, fault=f"'{case}' is listed more than once. Give each row its own 'case' name.")
            ids[at] = ((*folders, f"line{row.line}"), case)
    named = [replace(row, name=name) for row, name in zip(rows, names.unique_names(ids), strict=True)]
    return sorted(named, key=lambda row: row.name)


def _is_remark(record: list[str]) -> bool:
    """An empty row, a comment, or a sentence below the table."""
    return not any(record[1:]) and (not any(record) or record[0].startswith("#") or record[0].count(" ") > 1)


def _parse_row(path: str, line: int, columns: list[str | None], record: list[str]) -> _Row:
    cells = {
        column: cell
        for column, cell in zip(columns, record, strict=False)
        if column and cell and (column == "case" or cell.lower() not in _NOTHING)
    }
    try:
        if any(record[len(columns) :]):
            raise InputError("the row has more cells than the header. Put quotes around cells that hold a separator.")
        if "scheme" in cells:
            check_scheme(cells["scheme"].lower())
        files = {column: _resolve(path, cells[column]) for column in _FILE_COLUMNS if column in cells}
    except InputError as error:
        return _Row(line, cells, str(error))
    return _Row(line, cells | files)


def _case_id(row: _Row) -> tuple[tuple[str, ...], str]:
    """The case column; or else the id in the first file's name, or its folder."""
    cells = row.cells
    if "case" in cells:
        return (), cells["case"]
    path = next((cells[column] for column in _FILE_COLUMNS if column in cells), f"line{row.line}")
    folders = tuple(path.split("/")[-3:-1])
    stem = names.nifti_stem(storage.name(path)) or storage.name(path)
    return folders, names.parse_stem(stem).case or storage.name(storage.parent(path))


def _read_table(path: str) -> tuple[list[str | None], list[tuple[int, list[str]]]]:
    """The header's columns, and the numbered records below it. The header is the first line that names file columns."""
    try:
        content = storage.read_bytes(path, _MAX_BYTES)
        text = content.decode("utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if len(content) == _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a manifest. Split it.")
    lines = io.StringIO(text, newline="").readlines()
    try:
        for above, line in enumerate(lines[:_HEADER_LINES]):
            for delimiter in ",;\t|":
                columns = _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
                known = [column for column in columns if column]
                if len(known) < 2 or not set(known) & set(_FILE_COLUMNS):
                    continue
                if twice := [column for column, count in Counter(known).items() if count > 1]:
                    raise InputError(
                        f"{path}, line {above + 1}: two columns give the {twice[0]}. Rename or remove one."
                    )
                reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True)
                records = [(above + 1 + reader.line_num, [cell.strip() for cell in record]) for record in reader]
                for line_number, record in records:
                    # An unclosed quote would swallow the rows below it without a word.
                    if any("\n" in cell and ".nii" in cell.lower() for cell in record):
                        raise InputError(f"{path} has a quote that is not closed, above line {line_number}. Close it.")
                return columns, records
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV ({error}). Save it as 'CSV UTF-8'.") from None
    raise InputError(
        f"{path} has no header that names a manifest's columns. "
        "Start it with: case,flair,t1,t1ce,t2,label (and optionally patient,split)."
    )


def _columns(header: list[str]) -> list[str | None]:
    """What each heading stands for, or None for a column of the user's own."""
    columns = []
    for heading in header:
        words = re.sub(r"[\s_-]+", " ", heading.lower()).strip("# ")
        words = re.sub(r" ?(file ?name|file|path)$", "", words)
        role = names.role_of(words)
        listed = next((column for column, pattern in _COLUMNS.items() if re.fullmatch(pattern, words)), None)
        columns.append(names.LABEL if role == names.MASK else role if role in _FILE_COLUMNS else listed)
    return columns


def _resolve(manifest: str, cell: str) -> str:
    """Relative paths start at the manifest's folder, and may use Windows' separator."""
    if "\0" in cell or re.match(r"[A-Za-z]:[\\/](?!/)", cell):
        raise InputError(f"{cell!r} is not a path on this system. Write it relative to the manifest's folder.")
    cell = cell.replace("\\", "/")
    if "://" in cell or cell.startswith(("/", "~/")):
        return storage.absolute(cell)
    folder = storage.parent(manifest)
    if storage.is_remote(folder):
        return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{cell}")
    return storage.absolute(storage.join(folder, cell))
