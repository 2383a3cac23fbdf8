"""Names for patients and studies that hold no patient's name, birth date or accession number."""

import re
from collections import defaultdict
from collections.abc import Sequence

from omtseg.data.find import names
from omtseg.data.find.dicom.headers import Header, Person
from omtseg.data.find.dicom.weighting import words_of
from omtseg.storage.keys import key_of

WITHHELD = "(withheld)"

_PLACEHOLDER = re.compile(r"[\W_0]*|anon\w*?(?<!\d)|unknown|none|null|n/?a|no ?id|patient|removed|x+", re.IGNORECASE)
_MAX_ID_CHARACTERS = 64


def reveals(text: str, person: Person) -> bool:
    """Whether `text` holds a part of the person's name, their birth date in any usual order, or an accession number."""
    words, joined = words_of(text).split(), words_of(text).replace(" ", "")
    is_code = person.is_pseudonym and person.name == person.id and bool(re.fullmatch(r"[\w-]*\d[\w-]*", person.name))
    if not (is_code or _is_placeholder(person.name)):
        parts = words_of(person.name).split()
        if "".join(parts) == joined:
            return True
        for part in filter(str.isalpha, parts):
            if len(part) > 3 or (len(part) > 1 and not part.isascii()):
                if part in joined or _without_umlauts(part) in _without_umlauts(joined):
                    return True
            elif len(part) > 1 and (part in words or joined.startswith(part)):
                return True
    accession = words_of(person.accession).replace(" ", "")
    if accession.strip("0") and (accession in joined if len(accession) > 3 else accession == joined):
        return True
    if born := re.fullmatch(r"(\d\d)(\d\d)\D?(\d\d)\D?(\d\d)", person.birth_date):
        century, year, month, day = born.groups()
        spellings = (
            year + month + day,
            *(start + end for start in (day + month, month + day) for end in (year, century + year)),
        )
        return any(spelling in joined for spelling in spellings)
    return False


def _is_placeholder(text: str) -> bool:
    """Whether it is what an anonymiser gives to everybody, such as `Anonymous^Patient`."""
    return bool(_PLACEHOLDER.fullmatch(text)) or all(map(_PLACEHOLDER.fullmatch, re.split(r"[\^ ,_]", text)))


def _without_umlauts(word: str) -> str:
    """Systems that know only ASCII write Müller as MUELLER."""
    return re.sub(r"(?<=[aou])e+", "", word)


def shown(text: str, person: Person) -> str:
    """A text of a header, fit for a table."""
    return WITHHELD if reveals(text, person) else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)[:_MAX_ID_CHARACTERS]


def name_patients(studies: Sequence[Header]) -> list[str]:
    """Each study's patient: the patient ID, or `anon-` and a hash where that is missing or reveals too much.

    The hash is of the UID of the patient's first study. One of a name could be undone by trying names.
    """
    with_id = defaultdict(set)
    for study in studies:
        with_id[study.person.id].add((study.person.birth_date, frozenset(words_of(study.person.name).split())))
    own: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, study in enumerate(studies):
        person = study.person
        if not _is_placeholder(person.id):
            own["id", person.id, *_distinction(person, with_id[person.id])].append(index)
        elif not _is_placeholder(person.name):
            own["name", words_of(person.name), person.birth_date].append(index)
        else:
            own["study", study.study_uid].append(index)
    safe = {key: names.safe_name(key[1][:_MAX_ID_CHARACTERS]) for key in own if key[0] == "id"}
    bearers = defaultdict(list)
    for key, name in safe.items():
        bearers[names.folded(name)].append(key)
    patients, taken = [""] * len(studies), set[str]()
    for key, indices in own.items():
        first = min((studies[index] for index in indices), key=chronologically)
        code = key_of(first.study_uid)[:8]
        if key not in safe or any(reveals(key[1], studies[index].person) for index in indices):
            name = f"anon-{code}"
        else:
            name = safe[key] if len(bearers[names.folded(safe[key])]) == 1 else f"{safe[key]}-{code}"
        while name in taken:  # an anonymiser gave two patients' studies one UID
            name += "x"
        taken.add(name)
        for index in indices:
            patients[index] = name
    return patients


def _distinction(person: Person, with_id: set[tuple[str, frozenset[str]]]) -> tuple[str, str]:
    """What tells the people apart to whom two sites gave one ID. A name that changed in part is still one person's."""
    births = {born for born, _ in with_id if born}
    spellings = [words for _, words in with_id if words]
    are_strangers = bool(spellings) and not frozenset.intersection(*spellings)
    return person.birth_date if len(births) > 1 else "", words_of(person.name) if are_strangers else ""


def chronologically(study: Header) -> tuple[int, float, str]:
    return study.study_date.toordinal() if study.study_date else 0, study.study_s or 0, study.study_uid


def case_name(patient: str, study: Header) -> str:
    """The date is always a part of it, so that no case is renamed when its patient returns."""
    return "_".join(filter(None, [patient, shown_date(study)]))


def shown_date(study: Header) -> str:
    """The study's date as in 20240131, unless it has none, or the patient was born on that day."""
    day = f"{study.study_date:%Y%m%d}" if study.study_date else ""
    return "" if day in (re.sub(r"\D", "", study.person.birth_date), study.person.accession) else day
