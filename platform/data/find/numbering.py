"""Which number in the cases' names counts the patients, judged by the whole data set.

A name's stem is its start up to a number. In GBM001_M0 the stem GBM001 is a patient, because many such stems recur
with the same few suffixes. In Subject_01_001 the stem Subject_01 is a site, because few such stems have many numbers.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median_high
from typing import NamedTuple

from omtseg.config.sequences import GAP
from omtseg.data.find.patient_words import (
    VISIT,
    YEAR,
    is_site,
    is_visit,
    may_number_patients,
    name_key,
    name_shape,
    numbered_patient,
    without_sure_visits,
)

FEW_VISITS = 4  # of a patient who is known only by the shape of the data set
SOME_VISITS = 8
MANY_VISITS = 12  # of a patient whose number looks more like a patient's than those of the visits do
MOST_VISITS = 40  # of a patient whose name, or whose visits' names, say that it is one

Place = tuple[str, ...]  # a case's folders, then its id

_COUNTER = re.compile(rf"(?<=\d){GAP}(\d+)(?![^\W_])|(?<=[^\W_]){GAP}([vt]\d\d?)(?![^\W_])", re.IGNORECASE)
_STEM_END = re.compile(rf"\d(?!\d|{GAP}(?!{YEAR})\d+(?![^\W_]))")
_INNER_ID = re.compile(rf"(?<={GAP})[^\W\d_]+\d{{3,}}(?![^\W_])")  # GBM001 of M0_GBM001
_WORDED_ID = re.compile(r"(?!scan|exam|mri|series|run)[^\W\d_]{2}|\d.*[^\W\d_]{2}", re.IGNORECASE)


class Sites:
    """The stems after which a number counts patients, not visits: Subject_01 of Subject_01_017, UKER of UKER_T17."""

    def __init__(self, places: Sequence[Place]) -> None:
        families: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        cases: Counter[str] = Counter()
        for place in places:
            counted = {(stem, counter) for part in place for stem, counter, _ in _counted(part)}
            cases.update({stem for stem, _ in counted})
            for stem, counter in counted:
                families[name_shape(stem)][stem].add(counter)
        self._stems: set[str] = set()
        for family in families.values():
            if _counts_patients(family, share=max(cases[stem] for stem in family) / len(places)):
                self._stems.update(family)
        # Where Subject_01_02 is a site, Subject_01 is no patient either.
        self._stems |= {shorter for stem in self._stems for shorter, _, _ in _counted(stem)}

    def numbers_patient(self, part: str) -> bool:
        return any(stem in self._stems for stem, _, _ in _counted(part))

    def narrowed(self, name: str, part: str) -> str:
        """`name`, which was cut from `part`, with the patient's number put back if a site's name lost it."""
        for stem, _, with_counter in _counted(part):
            if stem in self._stems and _starts_with(name, stem) and not _starts_with(name, with_counter):
                name = with_counter
        return name


def _starts_with(name: str, words: str) -> bool:
    return f"{name_key(name)}_".startswith(f"{name_key(words)}_")


def _counted(part: str) -> Iterator[tuple[str, str, str]]:
    """For each number that follows a stem: the stem's key, the number, and the two together as written."""
    plain = without_sure_visits(part)
    for match in _COUNTER.finditer(plain):
        if not re.fullmatch(YEAR, counter := match[1] or match[2]):
            yield name_key(plain[: match.start()]), counter.lower(), plain[: match.end()]


def _counts_patients(counters_by_stem: Mapping[str, set[str]], *, share: float) -> bool:
    """Whether the typical case would have too many fellows for these numbers to count visits.

    `share` is the fraction of all cases that the commonest stem has.
    The wider of two numbers is more likely the patient's. With many stems, joining costs little and is the safe error.
    """
    typical = median_high(len(counters) for counters in counters_by_stem.values() for _ in counters)
    all_counters = set().union(*counters_by_stem.values())
    counter_digits = min(len(counter.lstrip("vt")) for counter in all_counters)
    stem_digits = _digits(counters_by_stem)
    if len(counters_by_stem) == 1 and share > 0.5:
        return typical > (1 if share == 1 and counter_digits > 1 else FEW_VISITS)
    if all(counter.startswith("v") for counter in all_counters):
        plausible = MOST_VISITS
    elif counter_digits == 1 or counter_digits < stem_digits or counter_digits > 5:  # the longest are accession numbers
        plausible = MANY_VISITS
    elif counter_digits == stem_digits or not any(map(str.isdigit, all_counters)):
        plausible = SOME_VISITS
    else:
        plausible = FEW_VISITS
    return typical > max(plausible, len(counters_by_stem) // 2)


def _digits(stems: Collection[str]) -> int:
    """The width of the stems' last numbers, where a year counts for none. It is 1 for 1, 2, … 120."""
    numbers = (stem[len(stem.rstrip("0123456789")) :] for stem in stems)
    return min(0 if re.fullmatch(YEAR, number) else len(number) for number in numbers)


class Stem(NamedTuple):
    name: str
    at: int  # the part of the place that holds it
    sites: Place  # the folders above it that are called sites, each of which numbers its own patients


@dataclass(frozen=True, order=True)
class _Evidence:
    """For a family of stems being the patients. Where two families cross, as in M0/GBM001, the greater wins."""

    many: bool
    called_patients: bool
    digits: int
    stems: int


def recurring_stems(places: Sequence[Place], in_patient_folder: Callable[[Place], bool]) -> dict[Place, Stem]:
    """The patient's stem of each place, where stems of one shape recur with the same few suffixes or folders."""
    families: dict[tuple[int, str], list[tuple[Place, Stem]]] = defaultdict(list)
    for place in places:
        for at, part in enumerate(place):
            for name, shape in _stems(part):
                families[len(place) - at, shape].append((place, Stem(name, at, tuple(filter(is_site, place[:at])))))
            if numbered_patient(part):
                break  # below a patient, case1 and scan_2 are visits
    weighed = [(found, family) for family in families.values() if (found := _weigh(family, in_patient_folder))]
    weighed.sort(key=lambda one: (one[0], -one[1][0][1].at))
    return {place: stem for _, family in weighed for place, stem in family}


@lru_cache(maxsize=4096)
def _stems(part: str) -> list[tuple[str, str]]:
    """Each stem or id in `part` that may be a patient, with its shape. A suffix that is a bare number is not cut."""
    in_dates = {at for visit in VISIT.finditer(part) for at in range(visit.start() + 1, visit.end())}
    ends = [match.end() for match in _STEM_END.finditer(part) if match.end() not in in_dates]
    names = [part[:end] for end in ends if end == len(part) or not numbered_patient(part[end:])]
    names += [match[0] for match in _INNER_ID.finditer(part) if not is_site(part[: match.start() - 1])]
    return [(name, name_shape(name)) for name in names if may_number_patients(name)]


def _weigh(family: list[tuple[Place, Stem]], in_patient_folder: Callable[[Place], bool]) -> _Evidence | None:
    """None unless these stems are patients."""
    keys = [name_key("_".join([*stem.sites, stem.name])) for _, stem in family]
    cases = Counter(keys)
    if len(cases) == len(family) or not _share_visits(family, keys):
        return None
    names = {stem.name for _, stem in family}
    visits = median_high(count for count in cases.values() if count > 1)
    digits = min(_digits(names), 3)
    called_patients = all(map(numbered_patient, names))
    like_ids = called_patients or (digits == 3 and all(map(_WORDED_ID.match, names)))
    plausible = max(len(cases), FEW_VISITS if digits > 1 else 0, MANY_VISITS if like_ids else 0)
    if visits > min(plausible, MOST_VISITS):
        return None
    # In smith/1 and smith/2 the folder is the patient. It takes better evidence to make it the visit.
    enough_stems = len(cases) > max(visits, FEW_VISITS if digits > 1 else MANY_VISITS) and not all(map(is_visit, names))
    if not (like_ids or enough_stems) and any(in_patient_folder(place[: stem.at]) for place, stem in family):
        return None
    return _Evidence(len(cases) > MANY_VISITS, called_patients, digits, len(cases))


def _share_visits(family: list[tuple[Place, Stem]], keys: list[str]) -> bool:
    """Whether a suffix or a folder that tells one stem's cases apart is also found with another stem."""
    above = [place[: stem.at] for place, stem in family]
    affixes = [place[stem.at].replace(stem.name, "", 1) for place, stem in family]
    below = [place[stem.at + 1 : stem.at + 2] for place, stem in family]
    for visits in (above, affixes, below):
        pairs = set(zip(keys, visits, strict=True))
        visits_of, stems_with = Counter(key for key, _ in pairs), Counter(visit for _, visit in pairs)
        if any(visits_of[key] > 1 and stems_with[visit] > 1 for key, visit in pairs):
            return True
    return False
