"""A patient's time points: what names them, their order, and how the volumes change from one to the next."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

from omtseg.data.find.files import CaseFiles
from omtseg.data.find.names import role_of
from omtseg.data.find.patient_words import VISIT, YEAR, is_visit, name_key, numbered_patient

Row = dict[str, Any]

VISIT_COLUMNS = ("patient", "time_point")
_DAYS = {"d": 1, "w": 7, "m": 365.25 / 12, "y": 365.25}
_UNIT = r"(days?|weeks?|wks?|months?|mos?|years?|yrs?)"
# In "visit2 week6", the weeks are 6 and not 2.
_SPAN = re.compile(rf"{_UNIT} ?(\d{{1,5}})(?: \d+)?|(\d{{1,5}})(?: (?![a-z]+ ?\d))?{_UNIT}")
_OPERATION, _TREATMENT = "op|operative|surgery|surgical", "rt|crt|tx|treatment|therapy|chemo"
_FOLLOW_UP = r"follow ?up|fu|third"
# In the order of a patient's course.
_STAGES = (
    rf"base ?line|bl|before|initial|first|primary|diagnosis|pre ?({_OPERATION})?",
    rf"intra ?({_OPERATION})?",
    rf"post ?({_OPERATION})",
    rf"pre ?({_TREATMENT})",
    rf"post ?({_TREATMENT})?|after|second|retest|rescan",
    _FOLLOW_UP,
    r"recurrence|recurrent|relapse|progression",
)
_NUMBERED = len(_STAGES)  # the stage of a time point that only has a number
_DATES = (
    (rf"({YEAR}) ?(\d\d) ?(\d\d)(?: ?t?\d{{4,6}})?", ["%Y %m %d"]),
    (rf"(\d\d?) (\d\d?) ({YEAR})", ["%d %m %Y", "%m %d %Y"]),
    (rf"(\d\d?) ?([a-z]{{3}})[a-z]* ?({YEAR})", ["%d %b %Y"]),
    (rf"([a-z]{{3}})[a-z]* (\d\d?) ({YEAR})", ["%b %d %Y"]),
    (rf"([a-z]{{3}})[a-z]* ?({YEAR})", ["%b %Y"]),
    (rf"^(\d\d)(\d\d)({YEAR})$", ["%d %m %Y", "%m %d %Y"]),
    (rf"^(\d\d?) ({YEAR})$", ["%m %Y"]),
    # As a spreadsheet saves them.
    (r"^(\d\d?) (\d\d?) (\d\d)$", ["%d %m %y", "%m %d %y", "%y %m %d"]),
    (r"^(\d\d?) ?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* ?(\d\d)$", ["%d %b %y"]),
)
# Names are read without their punctuation, which would turn day -7 into day 7, and 1.5 years into 5.
_SIGNED_OR_DECIMAL = re.compile(rf"(?:^|[\s_])[-−]\d|\d[.,]\d+[\s_-]?{_UNIT}|{_UNIT}[\s_-]?\d+[.,]\d", re.IGNORECASE)


class _Time(NamedTuple):
    key: tuple[float, ...]  # sorts a patient's time points
    day: float | None


def visit_cells(files: CaseFiles) -> dict[str, str]:
    """The patient, and the time point: as stated, or else as the case's name or the folders of its scans give it."""
    case, patient = files.name, files.patient
    if files.visit.name or files.series:
        return {"patient": patient, "time_point": files.visit.name}
    rest = case[len(patient) :].strip("-_. ") if name_key(case).startswith(name_key(patient)) else ""
    named = "_".join(found[0] for found in VISIT.finditer(rest or case)) if case != patient else ""
    folders = (folder for path in files.scan_paths[:1] for folder in reversed(path.split("/")[-4:-1]))
    in_folder = next((folder for folder in folders if is_visit(folder) and not role_of(folder)), "")
    # Where the patient is only a guess from the name, bern_1 and bern_2 may be two patients.
    is_certain = files.patient_source != "case name" or numbered_patient(patient)
    number = rest if is_certain and re.fullmatch(r"\D{0,6}\d+|[a-z]", rest, re.IGNORECASE) else ""
    return {"patient": patient, "time_point": named or number or in_folder}


def change_columns(volume_columns: Iterable[str]) -> list[str]:
    changes = (name for column in volume_columns for name in _change_columns(column))
    return ["visit_number", "days_since_first", *changes]


def changes_by_case(rows: Iterable[Row], volume_columns: Sequence[str]) -> dict[str, Row]:
    """The cells of `change_columns`, for the cases of patients with several time points whose order is certain."""
    by_patient = defaultdict(list)
    for row in rows:
        if row.get("patient") and row.get("time_point"):
            by_patient[row["patient"].strip()].append(row)
    changes = {}
    for own in by_patient.values():
        if len(own) < 2 or not (times := _times([row["time_point"] for row in own])):
            continue
        course = sorted(zip(times, own, strict=True), key=lambda pair: pair[0].key)
        first_day = course[0][0].day
        previous: Row = {}
        for visit, (time, row) in enumerate(course, 1):
            days = None if first_day is None or time.day is None else round(time.day - first_day)
            changes[row["case"]] = {"visit_number": visit, "days_since_first": days}
            changes[row["case"]] |= _changes(previous, row, volume_columns)
            previous = row
    return changes


def _change_columns(volume_column: str) -> tuple[str, str]:
    return f"{volume_column}_change", f"{volume_column.removesuffix('_ml')}_percent_change"


def _changes(previous: Row, row: Row, volume_columns: Sequence[str]) -> Row:
    cells: Row = {}
    for column in volume_columns:
        with suppress(KeyError, TypeError, ValueError):  # one of the two has no such volume
            before_ml, now_ml = float(previous[column]), float(row[column])
            if not math.isfinite(now_ml - before_ml):
                continue
            percent = round(100 * (now_ml / before_ml - 1), 1) if before_ml else None
            cells.update(zip(_change_columns(column), (round(now_ml - before_ml, 3), percent), strict=True))
    return cells


def _times(time_points: Sequence[str]) -> list[_Time] | None:
    """The place of each in time, or None if their names leave the order in doubt."""
    names = [re.sub(r"^(ses|mri?) ", "", " ".join(re.findall(r"[^\W_]+", name.casefold()))) for name in time_points]
    dated = any(re.search(pattern, name) for pattern, _ in _DATES for name in names)
    if not dated and any(map(_SIGNED_OR_DECIMAL.search, time_points)):
        return None
    times = _by_dates(names) if dated else _by_words(names)
    return times if times and len({time.key for time in times}) == len(times) else None


def _by_dates(names: Sequence[str]) -> list[_Time] | None:
    """01-02-2024 may have the day or the month first. If both fit every date, they must agree on the order."""
    for pattern, formats in _DATES:
        found = [match for name in names if (match := re.search(pattern, name))]
        if len(found) < len(names):
            continue
        readings: list[list[date]] = []
        for date_format in formats:
            with suppress(ValueError):
                readings.append([datetime.strptime(" ".join(match.groups()), date_format).date() for match in found])
        if len({tuple(sorted(range(len(names)), key=dates.__getitem__)) for dates in readings}) == 1:
            days = [day.toordinal() for day in readings[0]]
            is_certain = all(dates == readings[0] for dates in readings)
            pairs = zip(days, names, strict=True)
            return [_Time((day, *_numbers(name)), day if is_certain else None) for day, name in pairs]
    return None


def _by_words(names: Sequence[str]) -> list[_Time] | None:
    times, kinds = [], set()
    for name in names:
        span = _SPAN.search(name)
        before, after = (name[: span.start()], name[span.end() :]) if span else (name, "")
        words = re.sub(r"[\d ]+", " ", f"{before} {after}").strip()
        stage = next((at for at, pattern in enumerate(_STAGES) if re.fullmatch(pattern, words)), _NUMBERED)
        if span:
            day = int(span[2] or span[3]) * _DAYS[(span[1] or span[4])[0]]
            if stage == 0 and day:  # it may count backwards, as in "3 days before"
                return None
            # In "cycle 2 day 1" and "postop week 6", the days are not counted from the first time point.
            is_plain = not (words or before) or stage in (0, _STAGES.index(_FOLLOW_UP))
            cycles = [] if is_plain else _numbers(before)
            key = (_NUMBERED, *cycles, day, *_numbers(name[span.start() :])[1:])
            times.append(_Time(key, day if is_plain else None))
            kinds.add("a span of time" if is_plain else f"a span since {words} with {len(cycles)} numbers")
        else:
            times.append(_Time((stage, *_numbers(name)), 0 if stage == 0 else None))
            kinds |= {words if stage == _NUMBERED else "a stage"} if stage else set()
    # A second "preop" may be that of a second operation, and so come after the first "postop".
    stages = Counter(time.key[0] for time in times)
    if any(count > 1 and stage < min(max(stages), _STAGES.index(_FOLLOW_UP)) for stage, count in stages.items()):
        return None
    # The first stage comes before anything. But nothing says whether visit 2 came before week 6, or before "postop".
    return times if len(kinds) <= 1 else None


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", name)]
