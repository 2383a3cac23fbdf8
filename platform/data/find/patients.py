"""Which cases are visits of one patient, judged by the names of their folders and files.

Taking two patients for one only makes a split coarser, but taking one for two makes it leak. So each rule below
proposes a patient, and cases that share any proposal are one patient. Names that many cases share are taken for
sites or studies, and a guess that swallows most of the data set is dropped.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median_high

from omtseg.config.sequences import GAP
from omtseg.data.find import releases
from omtseg.data.find.names import folded
from omtseg.data.find.numbering import FEW_VISITS, MANY_VISITS, MOST_VISITS, Place, Sites, recurring_stems
from omtseg.data.find.patient_words import (
    VISIT,
    is_general,
    is_visit,
    name_key,
    name_shape,
    numbered_patient,
    without_visits,
)

# The more of the data set a guessed patient has, the fewer of its visits may go without a visit's word.
_MOST_UNNAMED_VISITS = ((1.0, FEW_VISITS), (0.5, MANY_VISITS), (0.1, 2 * MANY_VISITS))
_BIDS_SUBJECT = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?", re.IGNORECASE)
_VISIT_NUMBER = re.compile(
    rf"(.+?)(?:{GAP}(?:(?:scan|exam|study|mri?|s){GAP}?)?(?:\d{{1,8}}|[a-z])|(?<=\d)[a-z])", re.I
)


@dataclass(frozen=True)
class Patient:
    name: str
    source: str  # what told: "folder", "case name", or the kind of id


def infer_patients(cases: Sequence[tuple[Sequence[str], str]], case_names: Sequence[str]) -> list[Patient]:
    """The patient of each (folders, id). A case about which nothing is known is its own patient, under its name."""
    places = [(*folders, case) if case not in folders[-1:] else tuple(folders) for folders, case in cases]
    tree = _Tree(places)
    guessed = [list(dict.fromkeys(tree.proposals(place))) for place in places]
    too_wide = _swallowing(places, guessed)
    proposals = [
        [*(patient for patient in proposed if patient not in too_wide), Patient(name, "case name")]
        for proposed, name in zip(guessed, case_names, strict=True)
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
            one, other = find(index), find(first_with.setdefault(name_key(patient.name), index))
            leader[max(one, other)] = min(one, other)
    best: dict[int, list[Patient]] = defaultdict(list)
    for index, proposed in enumerate(proposals):
        best[find(index)].append(proposed[0])
    chosen = {
        index: min(patients, key=lambda one: (not one.source.endswith(" id"), len(one.name), one.name, one.source))
        for index, patients in best.items()
    }
    return [chosen[find(index)] for index in range(len(places))]


@lru_cache(maxsize=4096)
def identified(part: str) -> Patient | None:
    """The patient whom a release's id, or a BIDS id, names."""
    if known := releases.patient_of(part):
        return Patient(*known)
    match = _BIDS_SUBJECT.fullmatch(part)
    return Patient(match[1].lower(), "BIDS id") if match else None


def _swallowing(places: list[Place], proposals: list[list[Patient]]) -> set[Patient]:
    """The guesses that would make much of the data set one patient, with too many cases that name no visit."""
    own: dict[Patient, list[Place]] = defaultdict(list)
    for place, proposed in zip(places, proposals, strict=True):
        for patient in proposed:
            own[patient].append(place)
    too_wide = set()
    for patient, visits in own.items():
        share = len(visits) / len(places)
        plausible = next((most for least_share, most in _MOST_UNNAMED_VISITS if share >= least_share), None)
        if plausible and not patient.source.endswith(" id"):
            unnamed = {tuple(part for part in _scope(place) if not is_general(part)) for place in visits}
            if len(unnamed) > plausible:
                too_wide.add(patient)
    return too_wide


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
            self.namesakes.update({name_key(name) for part in place for name in _shortenings(part)})
        self.patient_folders = {node for parent in list(self.children) for node in self._patient_folders(parent)}
        self.stems = {stem for parent in self.children for stem in self._numbered_stems(parent)}
        self.sites = Sites(places)
        self.recurring = recurring_stems(
            [place for place in places if not any(map(identified, place))], self.patient_folders.__contains__
        )

    def proposals(self, place: Place) -> Iterator[Patient]:
        """The most trusted first."""
        known = next(filter(None, map(identified, reversed(place))), None)
        if known:
            yield known
        start = 0
        if stem := self.recurring.get(place):
            start = stem.at  # the folders above it are visits or sites
            source = "folder" if stem.at < len(place) - 1 or stem.name == place[-1] else "case name"
            yield Patient("_".join([*stem.sites, self.sites.narrowed(stem.name, place[stem.at])]), source)
        numbered_above = False
        under_visit = False
        for at, part in enumerate(place[start:], start):
            node = place[: at + 1]
            names: list[str] = []
            if not identified(part) and not numbered_above:
                numbered = numbered_patient(part)
                if numbered and self.namesakes[name_key(numbered)] <= MOST_VISITS:
                    names.append(numbered)
                    numbered_above = True  # below a patient, case1 and scan_2 are visits
                if self.cases_under[node] == 1:
                    names += self._without_visit(part, place[:at], under_visit=under_visit)
            if node in self.patient_folders:
                names.append(without_visits(part))
                numbered_above = True
            for name in names:
                scope = _scope(place[:at]) if len(self.scopes[tuple(map(folded, place[at:]))]) > 1 else ()
                is_folder = at < len(place) - 1 or (at > 0 and name == part and VISIT.search(place[at - 1]))
                yield Patient(
                    "_".join([*scope, self.sites.narrowed(name, part)]), "folder" if is_folder else "case name"
                )
            if VISIT.search(part) and not (stem and at == stem.at) and not self.sites.numbers_patient(part):
                under_visit = True  # T01 is no time point where it numbers the patient

    def _without_visit(self, part: str, above: Place, *, under_visit: bool) -> Iterator[str]:
        """Patients for a part that is one case's, where it or a folder above it names the visit."""
        plain = without_visits(part)
        names: list[str] = []
        if plain != part:
            before = VISIT.split(part)[0].rstrip("-_. ")
            names = [before, plain] if re.search(r"\d", before) else [plain]
        elif under_visit:
            names = [part]
        yield from (name for name in names if not is_general(name) and self.namesakes[name_key(name)] <= MOST_VISITS)
        if (stem := _stem(part)) and (above, name_key(stem)) in self.stems:
            yield stem

    def _patient_folders(self, parent: Place) -> Iterator[Place]:
        """The folders in `parent` that hold visits, by the visits' names or else by being many and small."""
        folders = [(*parent, child) for child in self.children[parent]]
        candidates = [node for node in folders if node in self.children and self._may_be_patient(node)]
        many_and_small = len(candidates) > 1 and _are_few([self.cases_under[node] for node in candidates])
        for node in candidates:
            visits = [(*node, child) for child in self.children[node] if is_visit(child)]
            by_name = self.cases_under[node] <= MOST_VISITS and any(map(self._is_one_visit, visits))
            by_shape = many_and_small and 1 < self.cases_under[node] <= MOST_VISITS and not self._holds_patients(node)
            if by_name or by_shape:
                yield node

    def _may_be_patient(self, folder: Place) -> bool:
        name = folder[-1]
        return not is_general(without_visits(name)) or bool(numbered_patient(name))

    def _is_one_visit(self, folder: Place) -> bool:
        """Whether a folder that names a time holds one patient's visit, and not the patients seen at that time."""
        below = self.children.get(folder, [])
        own = numbered_patient(folder[-2])
        return self.cases_under[folder] == 1 and all(own or not numbered_patient(child) for child in below)

    def _holds_patients(self, folder: Place) -> bool:
        below = self.children[folder]
        if any(self.cases_under[(*folder, child)] > 1 for child in below):
            return True
        return not numbered_patient(folder[-1]) and any(identified(name) or numbered_patient(name) for name in below)

    def _numbered_stems(self, parent: Place) -> Iterator[tuple[Place, str]]:
        """Of smith_1, smith_2, jones_1, … the names before the number, where they are many and each has few cases."""
        parts = [child for child in self.children[parent] if self.cases_under[(*parent, child)] == 1]
        by_shape: dict[str, Counter[str]] = defaultdict(Counter)
        for part in parts:
            if (stem := _stem(part)) and not identified(part) and not is_general(stem):
                by_shape[name_shape(stem)][name_key(stem)] += 1
        unnumbered = {name_key(part) for part in parts}
        # Three digits and more usually count a site's patients, so they pass for visits only where they are very few.
        serial = {name_key(stem) for part in parts if (stem := _stem(part)) and re.search(r"(?<!\d)\d{3,5}\Z", part)}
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


def _scope(folders: Place) -> Place:
    return tuple(filter(None, map(without_visits, folders)))


def _stem(part: str) -> str | None:
    match = _VISIT_NUMBER.fullmatch(without_visits(part))
    return match[1] if match else None


def _shortenings(part: str) -> set[str]:
    before = VISIT.split(part)[0].rstrip("-_. ")
    return {before, without_visits(part), numbered_patient(part) or part}
