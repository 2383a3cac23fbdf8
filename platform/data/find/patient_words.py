"""What one name says by itself: which of its words name a visit, a numbered patient, or a set of patients."""

import re
from functools import lru_cache

from omtseg.config.sequences import GAP
from omtseg.data.find.names import folded

_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
YEAR = r"(?:19|20)\d\d"
_UNIT = r"(?:days?|weeks?|wks?|months?|mos?|years?|yrs?)"
_VISIT_WORDS = (
    rf"{YEAR}{GAP}?[01]\d{GAP}?[0-3]\d(?:t?\d{{4,6}})?|[0-3]?\d{GAP}[0-3]?\d{GAP}{YEAR}",
    rf"(?:\d\d?{GAP}?)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{{0,6}}{GAP}?{YEAR}",
    r"ses-[^\W_]+",
    rf"(?:ses|sess|session|visit|time{GAP}?point|tp|{_UNIT}|follow{GAP}?up|fu){GAP}?\d+[a-z]?(?:-\d{_END})?",
    rf"[vt]\d{{1,2}}|\d+{GAP}?{_UNIT}",
    rf"(?:pre|post|intra){GAP}?(?:op(?:erative)?|rt|crt|tx|treatment|therapy|surgery|surgical|chemo)?\d?",
    rf"base{GAP}?line|bl|follow{GAP}?up|fu|before|after|initial|first|second|third|retest|rescan",
    r"(?:recurrence|recurrent|relapse|progression)\d?|primary|diagnosis",
)
VISIT = re.compile(rf"(?:{_START}|(?<=\d)(?=[a-z]))(?:{'|'.join(_VISIT_WORDS)}){_END}", re.IGNORECASE)
_NUMBERED_PATIENT = re.compile(
    rf".*?{_START}(?:p|pt|pat|patient|participant|sub|subj|subject|case|id){GAP}?"
    rf"(?!{YEAR}{GAP}\d{{3}})\d+(?=[a-z]?{_END})",
    re.IGNORECASE,
)
_SITE_WORDS = r"site|cent(?:er|re)|hospital|clinic|inst(?:itution)?|cohort|grade"
_SET_WORDS = (
    rf"{_SITE_WORDS}|scanner|vendor|group|arm|batch|part|fold|split|set|data(?:set)?|task|study|trial|project"
    r"|collection|release|version|train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|raw|(?:pre)?processed|old|new"
)
_SUBJECT_WORDS = r"hgg|lgg|gbm|glioma|meningioma|tumou?r|control|brain|brats|image|case|patient|subject|phantom"
# Words for sets of patients, or for anything at all. A name made only of these and of numbers is nobody's.
_GENERAL_WORD = re.compile(rf"(?:{_SET_WORDS}|{_SUBJECT_WORDS}|mri?|scan|exam)s?", re.IGNORECASE)
_SITE = re.compile(rf"(?:{_SITE_WORDS})(?:{GAP}[^\W_]+|\d+|[a-z])|[hl]gg", re.IGNORECASE)
_LETTERED_NUMBER = re.compile(r"[vt]\d{1,2}", re.IGNORECASE)


def name_key(name: str) -> str:
    return folded(name).replace("-", "_").replace(".", "_").replace(" ", "_")


def name_shape(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"\D+", "a", name))


@lru_cache(maxsize=4096)
def without_visits(part: str) -> str:
    pieces = VISIT.split(part)
    return "_".join(filter(None, (piece.strip("-_. ") for piece in pieces))) if len(pieces) > 1 else part


@lru_cache(maxsize=4096)
def without_sure_visits(part: str) -> str:
    """As `without_visits`, but T01 and V2 stay, since they may number patients."""
    if not VISIT.search(part):
        return part
    marked = VISIT.sub(lambda visit: visit[0] if _LETTERED_NUMBER.fullmatch(visit[0]) else "/", part)
    return "_".join(filter(None, (piece.strip("-_. ") for piece in marked.split("/"))))


@lru_cache(maxsize=4096)
def is_site(folder: str) -> bool:
    """Whether a folder says that its patients are not those of the next one: site2, hospital_Bern, HGG."""
    return bool(_SITE.fullmatch(folder))


def may_number_patients(stem: str) -> bool:
    """Whether the number in `stem` may be a patient's: it may in 17, BT4 and GBM01, but not in 2019, site1 or week4."""
    plain = without_sure_visits(stem)
    if not re.search(r"\d", plain):
        return False
    if not is_general(plain) or numbered_patient(plain):
        return True
    return bool(re.search(rf"(?:{_SUBJECT_WORDS}){GAP}?\d+\Z", plain, re.IGNORECASE))


def is_visit(part: str) -> bool:
    """Whether `part` names a time and no patient: baseline, 2020-01-31, MR_week4."""
    plain = without_visits(part)
    return plain != part and is_general(plain)


@lru_cache(maxsize=4096)
def is_general(name: str) -> bool:
    if name.isdigit():
        return bool(re.fullmatch(YEAR, name))
    words = re.findall(r"[^\W\d_]+", name)
    if not words:
        return not name
    general = [word for word in words if _GENERAL_WORD.fullmatch(word)]
    # GBM_017 is a patient, but site_2 and site-a are not.
    numbered = re.search(r"(?<!\d)\d{3,}", re.sub(YEAR, "", name)) and not re.match(r"data|task", name.lower())
    return bool(general) and not numbered and all(word in general or len(word) == 1 for word in words)


@lru_cache(maxsize=4096)
def numbered_patient(part: str) -> str | None:
    """The start of `part` up to a patient's number: p7 of p7_scan2."""
    match = _NUMBERED_PATIENT.match(without_visits(part))
    return match[0] if match else None
