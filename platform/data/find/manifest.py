"""A CSV manifest: one row for each case, naming its files and optionally its patient, split and label scheme."""

import csv
import io
import itertools
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache, lru_cache

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.task import Task
from omtseg.data.find import names, releases
from omtseg.data.find.brain_masks import names_brain_mask
from omtseg.data.find.descriptions.task_file import is_path, task_named
from omtseg.data.find.dicom import identity
from omtseg.data.find.dicom.cases import as_scans, chosen_series, series_uses
from omtseg.data.find.dicom.choice import choose
from omtseg.data.find.dicom.given import GivenDicom, numbered
from omtseg.data.find.dicom.headers import Header
from omtseg.data.find.dicom.studies import Scan, Study
from omtseg.data.find.files import CaseFiles, Found, Problem, SeriesUse, Visit
from omtseg.data.find.grouping import layout
from omtseg.data.find.incomplete import is_something_else
from omtseg.data.find.patients import Patient, identified, infer_patients
from omtseg.data.find.request import CaseContents, ChosenSequences, Request, choose_sequences
from omtseg.errors import InputError

MAX_BYTES = 64 << 20
MAX_CASES = 100_000
MAX_LINES = 2_000_000  # a spreadsheet can save a million empty rows
MAX_LINE_CHARACTERS = 65_536
_HEADER_LINES = 50
_COLUMNS = {
    "case": r"case|(case )?(id|name)",
    "patient": r"(patient|subject|participant)( ?id)?",
    "split": r"split|set|subset|partition",
    "scheme": r"(label )?scheme",
    "image": r"image|scan",
    "dicom": r"dicom( (folder|dir|directory|zip|study))?",
}
_FILE_COLUMNS = (*GLIOMA_SEQUENCES, "image", names.LABEL)
_VISIT_HEADINGS = (r"((study|scan|exam|visit|mri?)[ _-]?)?date", r"time[ _-]?point|visit|session")  # the better first
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IMAGE_NAME = re.compile(r"\.(nii|nrrd|nhdr|mh[ad])", re.IGNORECASE)
_NOTHING = {"-", "na", "n/a", "#n/a", "nan", "none", "null", "?", "unknown"}
_FAILED_FORMULAS = {"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}
_NOTHING |= _FAILED_FORMULAS


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]  # without the empty ones; files are absolute
    fault: str | None = None
    name: str = ""
    scheme: Task | None = None  # that of its scheme cell
    further: tuple[str, ...] = ()  # the columns of sequences beside the usual four
    doubt: str | None = None  # why a sequence that it lacks may not really be missing
    own: dict[str, str] = field(default_factory=dict)  # the cells of the user's own columns, by their headings
    numbers: dict[str, str | None] = field(default_factory=dict)  # of the chosen series; None to leave a sequence out
    study: Study | None = None  # that of its dicom cell
    series: dict[str, Scan] = field(default_factory=dict)  # for the sequences whose cells name DICOM
    dicom_patient: str | None = None

    @property
    def header(self) -> Header | None:
        return self.study.header if self.study else next((scan.header for scan in self.series.values()), None)

    @property
    def file_columns(self) -> list[str]:
        """Further sequences come last, so that asking for one does not rename the case."""
        return [column for column in (*_FILE_COLUMNS, *self.further) if column in self.cells]

    @property
    def sequences(self) -> list[str]:
        return [column for column in self.file_columns if column not in ("image", names.LABEL)]


def is_manifest(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv"))


def manifest_cases(path: str, request: Request) -> Found:
    rows = _read_rows(path, request)
    contents = [CaseContents(_scans(row, request), request.channels, request.task or _scheme(row)) for row in rows]
    sequences = choose_sequences(request, contents)
    found = Found([], [], list(sequences.notes), sequences.names)
    for row, patient in zip(rows, _patients(rows), strict=True):
        try:
            files = _case_files(row, request, sequences, found.series)
            files = replace(files, brain=_brain(path, row), visit=_visit(row))
            if patient:
                files = replace(files, patient=patient.name, patient_source=patient.source)
            else:  # only a split needs the patient, so the case can still be segmented
                problem = (
                    f"{path}, line {row.line}: the patient is empty, but other rows name theirs, so this case could "
                    "end up apart from its patient's other cases. Fill in the cell."
                )
                files = replace(files, label_problem=problem)
            found.cases.append(files)
        except InputError as error:
            found.problems.append(Problem(row.name, f"{path}, line {row.line}: {error}"))
    return found


def manifest_labels(path: str, request: Request) -> dict[str, tuple[str, Task | None]]:
    """Each labelled case's label file and scheme."""
    labelled = [row for row in _read_rows(path, request, names_only=True) if names.LABEL in row.cells]
    for row in labelled:
        if row.fault:
            raise InputError(f"{path}, line {row.line}: {row.fault}")
    return {row.name: (row.cells[names.LABEL], request.task or _scheme(row)) for row in labelled}


def manifest_columns(path: str) -> dict[str, dict[str, str]]:
    """Each case's cells in the user's own columns, by their headings, and its `patient` and `split`."""
    rows = _read_rows(path, Request(modalities=names.COMMON_SEQUENCES))
    columns = {}
    for row, patient in zip(rows, _patients(rows), strict=True):
        split = row.cells.get("split", "")
        known = {"patient": patient and patient.name, "split": _SPLITS.get(split.lower(), split)}
        columns[row.name] = {heading: cell for heading, cell in row.own.items() if not _IMAGE_NAME.search(cell)}
        columns[row.name] |= {heading: cell for heading, cell in known.items() if cell}
    return columns


def _brain(manifest: str, row: _Row) -> str | None:
    cells = (cell for heading, cell in row.own.items() if names_brain_mask(heading) and _IMAGE_NAME.search(cell))
    return next((_resolve(manifest, cell) for cell in cells), None)


def _visit(row: _Row) -> Visit:
    stated = (
        cell for pattern in _VISIT_HEADINGS for heading, cell in row.own.items() if re.fullmatch(pattern, heading, re.I)
    )
    return Visit(next(stated, row.study.visit if row.study else identity.shown_date(row.header) if row.header else ""))


def _patients(rows: list[_Row]) -> list[Patient | None]:
    """Each row's patient, or None where an empty cell leaves it in doubt."""
    stated = [row for row in rows if "patient" in row.cells]
    if not stated:
        inferred = iter(_inferred_patients([row for row in rows if not row.dicom_patient]))
        return [Patient(row.dicom_patient, "DICOM id") if row.dicom_patient else next(inferred) for row in rows]
    renamed = {identified(row.name) for row in stated}
    patients: list[Patient | None] = []
    for row in rows:
        if "patient" in row.cells:
            patients.append(Patient(_patient(row.cells["patient"]), "manifest"))
        else:
            by_id = identified(row.name)
            patients.append(None if by_id in renamed else by_id)
    return patients


def _inferred_patients(rows: list[_Row]) -> list[Patient]:
    folders = [_first_file(row).split("/")[:-1] for row in rows]
    shared = len([*itertools.takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))])
    own = [
        [folder for folder in chain[shared:] if not layout.sorts_files(folder, rows[0].further)] for chain in folders
    ]
    places = [(chain, _case_id(row)[1]) for chain, row in zip(own, rows, strict=True)]
    return infer_patients(places, [row.name for row in rows])


def _scans(row: _Row, request: Request) -> dict[str, str]:
    """The file of each sequence."""
    if row.sequences or "image" not in row.cells:
        return {sequence: row.cells[sequence] for sequence in row.sequences}
    return dict.fromkeys(request.channels or (), row.cells["image"])


def _case_files(row: _Row, request: Request, sequences: ChosenSequences, uses: list[SeriesUse]) -> CaseFiles:
    """What each series of a DICOM study was taken for is added to `uses`, even if the row is refused."""
    if row.fault:
        raise InputError(row.fault)
    scans, series = as_scans(row.name, {name: row.series[name] for name in sequences.names if name in row.series})
    if row.study:
        choice = choose(row.study, sequences.names, numbered(row.study, row.numbers))
        uses += series_uses(row.name, row.study, choice)
        scans, series = chosen_series(row.name, row.study, choice, sequences, partial=request.partial)
    cells, available = row.cells, _scans(row, request) | scans
    is_4d = "image" in cells and not row.sequences
    if is_4d and not request.channels:
        raise InputError(f"give the channel order of {cells['image']}, as in --channels flair,t1,t1ce,t2.")
    if missing := sequences.lacking(available, partial=request.partial):
        remedy = f"Fill in that column, or remove the row.{sequences.remedy(missing)}"
        raise InputError(f"there is no {' or '.join(missing)} file. {remedy}")
    if row.doubt and (missing := sequences.lacking(available, partial=False)):
        raise InputError(f"there is no {' or '.join(missing)} file, and {row.doubt}")
    split = cells.get("split")
    if split and split.lower() not in _SPLITS:
        raise InputError(f"'{split}' is not a split. Write train, validation or test, or leave the cell empty.")
    return CaseFiles(
        row.name,
        {modality: available[modality] for modality in sequences.names if modality in available},
        label=cells.get(names.LABEL),
        scheme=request.task or _scheme(row),
        split=_SPLITS[split.lower()] if split else None,
        channels=request.channels if is_4d else None,
        trust=request.trust,
        series=series,
    )


def _patient(cell: str) -> str:
    """One spelling for ids that a spreadsheet may have rewritten: 017, 17 and 17.0 are one, as are 1,007 and 1007."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    if re.fullmatch(r"[1-9]\d{0,2}([ ,.']\d{3})+", text) and not text.endswith(".000"):  # separators of thousands
        text = re.sub(r"\D", "", text)
    return f"{Decimal(text).normalize():f}" if re.fullmatch(r"\d{1,20}(\.0+|(\.\d+)?e\+?\d{1,2})?", text) else text


def _scheme(row: _Row) -> Task | None:
    if "scheme" in row.cells:
        return row.scheme
    label = row.cells.get(names.LABEL)
    if not label or "image" in row.cells or "labelstr" in label.lower():
        return None
    return releases.implied_scheme("/".join(label.split("/")[-2:]), label)


def _read_rows(path: str, request: Request, *, names_only: bool = False) -> list[_Row]:
    @cache
    def task_of(cell: str) -> Task:
        return task_named(_resolve(path, cell) if is_path(cell) else cell)

    further = tuple(name for name in names.further_sequences(request.mentioned) if _column(name, ()) is None)
    rows = [_resolved(path, replace(row, further=further), task_of) for row in _read_table(path, further)]
    if not rows:
        raise InputError(f"{path} lists no cases. Add one row for each case below the header.")
    if not (names_only and all("case" in row.cells for row in rows)):
        rows = _with_dicom(rows)
    ids = [_case_id(row) for row in rows]
    repeats = Counter(ids)
    for at, (row, (folders, case)) in enumerate(zip(rows, ids, strict=True)):
        if repeats[folders, case] > 1:
            rows[at] = replace(row, fault=f"'{case}' is listed more than once. Give each row its own 'case' name.")
            ids[at] = ((*folders, f"line{row.line}"), case)
    named = [replace(row, name=name) for row, name in zip(rows, names.unique_names(ids), strict=True)]
    return sorted(named, key=lambda row: row.name)


def _with_dicom(rows: list[_Row]) -> list[_Row]:
    """The rows with their studies and series. Their cases and patients are named by the headers, never by a path."""
    given, rows = GivenDicom(), list(rows)
    for at, row in enumerate(rows):
        try:
            if "dicom" in row.cells and not row.fault:
                rows[at] = replace(row, study=given.study(row.cells["dicom"], row.cells.get("case")))
            elif not row.fault and (series := given.series({name: row.cells[name] for name in row.sequences})):
                rows[at] = replace(row, series=series)
        except storage.OutageError:
            raise
        except InputError as error:
            rows[at] = replace(row, cells={"case": f"line{row.line}"} | row.cells, fault=str(error))
    headers = {at: row.header for at, row in enumerate(rows) if row.header}
    for (at, header), patient in zip(headers.items(), identity.name_patients(list(headers.values())), strict=True):
        cells = {"case": identity.case_name(patient, header)} | rows[at].cells
        rows[at] = replace(rows[at], cells=cells, dicom_patient=patient)
    return rows


def _is_remark(record: list[str]) -> bool:
    """An empty row, a comment, or a sentence below the table."""
    return not any(record[1:]) and (not any(record) or record[0].startswith("#") or record[0].count(" ") > 1)


def _parse_row(line: int, headings: list[str], columns: list[str | None], record: list[str]) -> _Row:
    cells = {
        column: cell
        for column, cell in zip(columns, record, strict=False)
        if column and cell and (column == "case" or cell.lower() not in _NOTHING)
    }
    if any(record[len(columns) :]):
        return _Row(
            line, cells, "the row has more cells than the header. Put quotes around cells that hold a separator."
        )
    written = list(zip(headings, columns, record, strict=False))
    own = {
        heading.strip(): cell
        for heading, column, cell in written
        if not column and cell and cell.lower() not in _NOTHING
    }
    numbers: dict[str, str | None] = {}
    if "dicom" in cells:
        scans = {
            column: cell for _, column, cell in written if column and cell and column not in (*_COLUMNS, names.LABEL)
        }
        if "image" in cells or any(map(_IMAGE_NAME.search, scans.values())):
            del cells["dicom"]  # it only says where the scans came from
        else:
            # R writes NA for an empty cell, so only "none" leaves a sequence out.
            blank = _NOTHING - _FAILED_FORMULAS - {"none"}
            numbers = {
                name: None if cell.lower() == "none" else cell
                for name, cell in scans.items()
                if cell.lower() not in blank
            }
            cells = {column: cell for column, cell in cells.items() if column not in scans}
    doubt = next(filter(None, itertools.starmap(_doubt, written)), None)
    return _Row(line, cells, doubt=doubt, own=own, numbers=numbers)


def _doubt(heading: str, column: str | None, cell: str) -> str | None:
    if column is None and _IMAGE_NAME.search(cell) and not (is_something_else(heading) or names_brain_mask(heading)):
        return f"the column '{heading}' lists an image but names no sequence. Correct its heading, or remove it."
    if column and column not in _COLUMNS and cell.lower() in _FAILED_FORMULAS:
        return f"the column '{heading}' holds {cell}, from a formula that failed. Fill in the cell, or empty it."
    return None


def _resolved(manifest: str, row: _Row, task_of: Callable[[str], Task]) -> _Row:
    """The row with absolute paths and its scheme, or with the fault that prevents that."""
    cells = row.cells
    try:
        scheme = task_of(cells["scheme"]) if "scheme" in cells else None
        files = {column: _resolve(manifest, cells[column]) for column in (*row.file_columns, *{"dicom"} & cells.keys())}
    except InputError as error:
        return replace(row, fault=row.fault or str(error))
    return replace(row, cells=cells | files, scheme=scheme)


def _first_file(row: _Row) -> str:
    return next((row.cells[column] for column in row.file_columns), f"line{row.line}")


def _case_id(row: _Row) -> tuple[tuple[str, ...], str]:
    """The case column; or else the id in the first file's name, or its folder."""
    cells = row.cells
    if "case" in cells:
        return (), cells["case"]
    path = _first_file(row)
    folders = tuple(path.split("/")[-3:-1])
    stem = names.image_stem(storage.name(path)) or storage.name(path)
    return folders, names.parse_stem(stem, row.further).case or storage.name(storage.parent(path))


def _read_table(path: str, further: tuple[str, ...]) -> list[_Row]:
    """The rows below the header, with their cells as written. Only the rows of cases are kept in memory."""
    lines = _read_lines(path)
    rows: list[_Row] = []
    try:
        header_line, delimiter, headings = _read_header(path, lines, further)
        columns = _columns(headings, further)
        for line, record in _records(path, lines, delimiter, header_line):
            # An unclosed quote would swallow the rows below it without a word.
            if any("\n" in cell and _IMAGE_NAME.search(cell) for cell in record):
                raise InputError(f"{path} has a quote that is not closed, above line {line}. Close it.")
            if _is_remark(record) or _repeats_header(record, columns, further):
                continue
            if len(rows) == MAX_CASES:
                raise InputError(f"{path} lists more than {MAX_CASES:,} cases, the limit for a manifest. Split it.")
            rows.append(_parse_row(line, headings, columns, record))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV ({error}). Save it as 'CSV UTF-8'.") from None
    return rows


def _records(path: str, lines: Iterator[str], delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """The records that are not empty, each with the number of its last line."""
    characters = 0

    def limited() -> Iterator[str]:
        nonlocal characters
        for number, line in enumerate(lines, start=header_line + 1):
            characters += len(line)
            if characters > MAX_LINE_CHARACTERS:  # quotes let one record run over many lines
                raise InputError(f"{path} has a quote that is not closed, above line {number}. Close it.")
            yield line

    reader = csv.reader(limited(), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        characters = 0
        if any(cells):
            yield header_line + reader.line_num, [cell.strip() for cell in cells]


def _read_lines(path: str) -> Iterator[str]:
    try:
        content = storage.read_bytes(path, MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, the limit for a manifest. Split it.")
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines, the limit for a manifest. Remove the empty ones.")
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline=""), start=1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: a line may have {MAX_LINE_CHARACTERS:,} characters at most. "
                "Remove the columns that omtseg does not need."
            )
        yield line


def _read_header(path: str, lines: Iterator[str], further: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the headings of the first line that names file columns."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), start=1):
        for delimiter in ",;\t|":
            headings = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = [column for column in _columns(headings, further) if column]
            if len(known) < 2 or not set(known) & {*_FILE_COLUMNS, "dicom", *further}:
                continue
            if twice := [column for column, count in Counter(known).items() if count > 1]:
                raise InputError(f"{path}, line {number}: two columns give the {twice[0]}. Rename or remove one.")
            return number, delimiter, headings
    raise InputError(
        f"{path} has no header that names a manifest's columns. "
        "Start it with: case,flair,t1,t1ce,t2,label (and optionally patient,split)."
    )


def _columns(headings: list[str], further: tuple[str, ...]) -> list[str | None]:
    columns = [_column(heading, further) for heading in headings]
    if columns.count(names.LABEL) > 1:  # beside a label, a GTV is a column of the user's own
        return [None if "gtv" in text.lower() else role for text, role in zip(headings, columns, strict=True)]
    return columns


def _repeats_header(record: list[str], columns: list[str | None], further: tuple[str, ...]) -> bool:
    return len(record) == len(columns) and all(
        _column(cell, further) == column for cell, column in zip(record, columns, strict=True) if column
    )


@lru_cache(maxsize=256)
def _column(heading: str, further: tuple[str, ...]) -> str | None:
    """What a heading stands for, or None for a column of the user's own."""
    words = re.sub(r"[\s_-]+", " ", heading.lower()).strip("# ")
    words = re.sub(r" ?(file ?name|file|path)$", "", words)
    role = names.role_of(words, further)
    if role == names.MASK:
        return names.LABEL
    if role in _FILE_COLUMNS or role in further:
        return role
    return next((column for column, pattern in _COLUMNS.items() if re.fullmatch(pattern, words)), None)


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
