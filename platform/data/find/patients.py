"""Which cases are visits of one patient, judged by the names of their folders and files.

Taking two patients for one only makes a split coarser, but taking one for two makes it leak. So each rule below
proposes a patient, and cases that share any proposal are one patient. Names that many cases share are taken for
sites or studies.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median_high

from omtseg.data.find import releases
from omtseg.data.find.names import folded

MOST_VISITS = 40  # of a patient whose name, or whose visits' names, say that it is one
FEW_VISITS = 4  # of a patient who is known only by the shape of the data set

_GAP = r"[-_. ]"
_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
_YEAR = r"(?:19|20)\d\d"
_UNIT = r"(?:days?|weeks?|wks?|months?|mos?|years?|yrs?)"
_VISIT_WORDS = (
    rf"{_YEAR}{_GAP}?[01]\d{_GAP}?[0-3]\d(?:t?\d{{4,6}})?|[0-3]?\d{_GAP}[0-3]?\d{_GAP}{_YEAR}",
    rf"(?:\d\d?{_GAP}?)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{{0,6}}{_GAP}?{_YEAR}",
    r"ses-[^\W_]+",
    rf"(?:ses|sess|session|visit|time{_GAP}?point|tp|{_UNIT}|follow{_GAP}?up|fu){_GAP}?\d+[a-z]?(?:-\d{_END})?",
    rf"[vt]\d{{1,2}}|\d+{_GAP}?{_UNIT}",
    rf"(?:pre|post|intra){_GAP}?(?:op(?:erative)?|rt|crt|tx|treatment|therapy|surgery|surgical|chemo)?\d?",
    rf"base{_GAP}?line|bl|follow{_GAP}?up|fu|before|after|initial|first|second|third|retest|rescan",
    r"(?:recurrence|recurrent|relapse|progression)\d?|primary|diagnosis",
)
_VISIT = re.compile(rf"(?:{_START}|(?<=\d)(?=[a-z]))(?:{'|'.join(_VISIT_WORDS)}){_END}", re.IGNORECASE)
_NUMBERED_PATIENT = re.compile(
    rf".*?{_START}(?:p|pt|pat|patient|participant|sub|subj|subject|case|id){_GAP}?"
    rf"(?!{_YEAR}{_GAP}\d{{3}})\d+(?=[a-z]?{_END})",
    re.IGNORECASE,
)
_BIDS_SUBJECT = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?", re.IGNORECASE)
_VISIT_NUMBER = re.compile(
    rf"(.+?)(?:{_GAP}(?:(?:scan|exam|study|mri?|s){_GAP}?)?(?:\d{{1,8}}|[a-z])|(?<=\d)[a-z])", re.I
)
# Words for sets of patients, or for anything at all. A name made only of these and of numbers is nobody's.
_GENERAL_WORD = re.compile(
    r"(?:site|cent(?:er|re)|hospital|clinic|inst(?:itution)?|scanner|vendor|cohort|group|arm|batch|part|fold|split|set"
    r"|data(?:set)?|task|study|trial|project|collection|release|version|grade|train(?:ing)?|test(?:ing)?"
    r"|val(?:id(?:ation)?)?|hgg|lgg|gbm|glioma|meningioma|tumou?r|control|brain|brats|raw|(?:pre)?processed|old|new"
    r"|mri?|scan|exam|image|case|patient|subject|phantom)s?",
    re.IGNORECASE,
)

Place = tuple[str, ...]  # a case's folders, then its id


@dataclass(frozen=True)
class Patient:
    name: str
    source: str  # what told: "folder", "case name", or the kind of id


def infer_patients(cases: Sequence[tuple[Sequence[str], str]], case_names: Sequence[str]) -> list[Patient]:
    """The patient of each (folders, id). A case about which nothing is known is its own patient, under its name."""
    places = [(*folders, case) if case not in folders[-1:] else tuple(folders) for folders, case in cases]
    tree = _Tree(places)
    proposals = [
        [*dict.fromkeys(tree.proposals(place)), Patient(name, "case name")]
        for place, name in zip(places, case_names, strict=True)
    ]
    first_with: dict[str, int] = {}
    leader = list(range(len(places)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    for index, proposed in enumerate(proposals):
        for patient in proposed:
            one, other = find(index), find(first_with.setdefault(_key(patient.name), index))
            leader[max(one, other)] = min(one, other)
    best: dict[int, list[Patient]] = defaultdict(list)
    for index, proposed in enumerate(proposals):
        best[find(index)].append(proposed[0])
    chosen = {
        index: min(patients, key=lambda one: (not one.source.endswith(" id"), len(one.name), one.name, one.source))
        for index, patients in best.items()
    }
    return [chosen[find(index)] for index in range(len(places))]


def identified(part: str) -> Patient | None:
    """The patient whom a release's id, or a BIDS id, names."""
    if known := releases.patient_of(part):
        return Patient(*known)
    match = _BIDS_SUBJECT.fullmatch(part)
    return Patient(match[1].lower(), "BIDS id") if match else None


class _Tree:
    """The cases' places, with the counts that tell a patient from a site."""

    def __init__(self, places: list[Place]) -> None:
        self.cases_under = Counter(place[:end] for place in places for end in range(1, len(place) + 1))
        self.children: dict[Place, list[str]] = defaultdict(list)
        for node in self.cases_under:
            self.children[node[:-1]].append(node[-1])
        # Sites may number their patients alike. That shows where one path is found under several folders.
        self.scopes: dict[Place, set[Place]] = defaultdict(set)
        self.namesakes: Counter[str] = Counter()
        for place in places:
            for at in range(len(place)):
                self.scopes[tuple(map(folded, place[at:]))].add(_scope(place[:at]))
            self.namesakes.update({_key(name) for part in place for name in _shortenings(part)})
        self.patient_folders = {node for parent in list(self.children) for node in self._patient_folders(parent)}
        self.stems = {stem for parent in self.children for stem in self._numbered_stems(parent)}

    def proposals(self, place: Place) -> Iterator[Patient]:
        """The most trusted first."""
        known = next(filter(None, map(identified, reversed(place))), None)
        if known:
            yield known
        numbered_above = False
        for at, part in enumerate(place):
            node = place[: at + 1]
            names: list[str] = []
            if not identified(part) and not numbered_above:
                numbered = _numbered_patient(part)
                if numbered and self.namesakes[_key(numbered)] <= MOST_VISITS:
                    names.append(numbered)
                    numbered_above = True  # below a patient, case1 and scan_2 are visits
                if self.cases_under[node] == 1:
                    names += self._without_visit(part, place[:at])
            if node in self.patient_folders:
                names.append(_without_visits(part))
                numbered_above = True
            for name in names:
                scope = _scope(place[:at]) if len(self.scopes[tuple(map(folded, place[at:]))]) > 1 else ()
                is_folder = at < len(place) - 1 or (at > 0 and name == part and _VISIT.search(place[at - 1]))
                yield Patient("_".join([*scope, name]), "folder" if is_folder else "case name")

    def _without_visit(self, part: str, above: Place) -> Iterator[str]:
        """Patients for a part that is one case's, where it or a folder above it names the visit."""
        plain = _without_visits(part)
        names: list[str] = []
        if plain != part:
            before = _VISIT.split(part)[0].rstrip("-_. ")
            names = [before, plain] if re.search(r"\d", before) else [plain]
        elif any(map(_VISIT.search, above)):
            names = [part]
        yield from (name for name in names if not _is_general(name) and self.namesakes[_key(name)] <= MOST_VISITS)
        if (stem := _stem(part)) and (above, _key(stem)) in self.stems:
            yield stem

    def _patient_folders(self, parent: Place) -> Iterator[Place]:
        """The folders in `parent` that hold visits, by the visits' names or else by being many and small."""
        folders = [(*parent, child) for child in self.children[parent]]
        candidates = [node for node in folders if node in self.children and self._may_be_patient(node)]
        many_and_small = len(candidates) > 1 and _are_few([self.cases_under[node] for node in candidates])
        for node in candidates:
            visits = [(*node, child) for child in self.children[node] if _is_visit(child)]
            by_name = self.cases_under[node] <= MOST_VISITS and any(map(self._is_one_visit, visits))
            by_shape = many_and_small and 1 < self.cases_under[node] <= MOST_VISITS and not self._holds_patients(node)
            if by_name or by_shape:
                yield node

    def _may_be_patient(self, folder: Place) -> bool:
        name = folder[-1]
        return not _is_general(_without_visits(name)) or bool(_numbered_patient(name))

    def _is_one_visit(self, folder: Place) -> bool:
        """Whether a folder that names a time holds one patient's visit, and not the patients seen at that time."""
        below = self.children.get(folder, [])
        own = _numbered_patient(folder[-2])
        return self.cases_under[folder] == 1 and all(own or not _numbered_patient(child) for child in below)

    def _holds_patients(self, folder: Place) -> bool:
        below = self.children[folder]
        if any(self.cases_under[(*folder, child)] > 1 for child in below):
            return True
        return not _numbered_patient(folder[-1]) and any(identified(name) or _numbered_patient(name) for name in below)

    def _numbered_stems(self, parent: Place) -> Iterator[tuple[Place, str]]:
        """Of smith_1, smith_2, jones_1, … the names before the number, where they are many and each has few cases."""
        parts = [child for child in self.children[parent] if self.cases_under[(*parent, child)] == 1]
        by_shape: dict[str, Counter[str]] = defaultdict(Counter)
        for part in parts:
            if (stem := _stem(part)) and not identified(part) and not _is_general(stem):
                by_shape[_shape(stem)][_key(stem)] += 1
        unnumbered = {_key(part) for part in parts}
        # Three digits and more usually count a site's patients, so they pass for visits only where they are very few.
        serial = {_key(stem) for part in parts if (stem := _stem(part)) and re.search(r"(?<!\d)\d{3,5}\Z", part)}
        for shape, counts in by_shape.items():
            if not _are_few(counts.values()):
                continue
            many = len(counts) >= (2 if "0" in shape else 3)
            for stem, count in counts.items():
                few = count <= (FEW_VISITS if stem in serial else MOST_VISITS)
                if few and (stem in unnumbered or (many and count > 1)):
                    yield parent, stem


def _are_few(cases_each: Collection[int]) -> bool:
    """Whether these are the numbers of cases of patients, and not of sites."""
    return median_high(cases_each) <= max(FEW_VISITS, len(cases_each))


def _key(name: str) -> str:
    return re.sub(_GAP, "_", folded(name))


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"\D+", "a", name))


@lru_cache(maxsize=4096)
def _without_visits(part: str) -> str:
    pieces = _VISIT.split(part)
    return "_".join(filter(None, (piece.strip("-_. ") for piece in pieces))) if len(pieces) > 1 else part


def _scope(folders: Place) -> Place:
    return tuple(filter(None, map(_without_visits, folders)))


def _is_visit(part: str) -> bool:
    """Whether `part` names a time and no patient: baseline, 2020-01-31, MR_week4."""
    plain = _without_visits(part)
    return plain != part and _is_general(plain)


@lru_cache(maxsize=4096)
def _is_general(name: str) -> bool:
    if name.isdigit():
        return bool(re.fullmatch(_YEAR, name))
    words = re.findall(r"[^\W\d_]+", name)
    if not words:
        return not name
    general = [word for word in words if _GENERAL_WORD.fullmatch(word)]
    # GBM_017 is a patient, but site_2 and site-a are not.
    numbered = re.search(r"(?<!\d)\d{3,}", re.sub(_YEAR, "", name)) and not re.match(r"data|task", name.lower())
    return bool(general) and not numbered and all(word in general or len(word) == 1 for word in words)


@lru_cache(maxsize=4096)
def _numbered_patient(part: str) -> str | None:
    """The start of `part` up to a patient's number: p7 of p7_scan2."""
    match = _NUMBERED_PATIENT.match(_without_visits(part))
    return match[0] if match else None


def _stem(part: str) -> str | None:
    match = _VISIT_NUMBER.fullmatch(_without_visits(part))
    return match[1] if match else None


def _shortenings(part: str) -> set[str]:
    before = _VISIT.split(part)[0].rstrip("-_. ")
    return {before, _without_visits(part), _numbered_patient(part) or part}
