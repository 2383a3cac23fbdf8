"""What the names of files, folders and cases say: the sequence, the case, the patient and the release."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from omtseg.data.files import MODALITIES
from omtseg.errors import InputError

LABEL = "label"
MASK = "mask"  # a label, unless the case has a file that says so more clearly
OTHER = "other"  # an image that is certainly neither a sequence of ours nor a label

_GAP = r"[-_. ]"
_SEPARATORS = "-_. "
_T1 = rf"t1(?:w|wi|{_GAP}?weighted)?"
# Tried in this order, so that "t1_ce" is not T1 and "t2_flair" is not T2.
_WORDS = {
    "flair": rf"(?:t2w?{_GAP}?)?flair|fla|t2f",
    "t1ce": rf"{_T1}{_GAP}?(?:\+?c|ce|gd|gado?|km|post(?:{_GAP}?(?:contrast|gad))?|contrast)|(?:ce|gd){_GAP}?{_T1}|ct1",
    "t1": rf"{_T1}(?:{_GAP}?(?:n|native|pre(?:{_GAP}?contrast)?))?",
    "t2": rf"t2(?:w|wi|{_GAP}?weighted)?",
    OTHER: rf"(?:brain|bet|head){_GAP}?(?:mask|seg(?:mentation)?)|prob(?:s|ability|abilities)?",
    LABEL: rf"(?:tumou?r{_GAP}?)?(?:d?seg|segm|segs|segmentations?|labels?)|gt|(?:ground{_GAP}?)?truth",
    MASK: rf"(?:(?:tumou?r|lesion){_GAP}?)?masks?",
}
_ANY_WORD = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _WORDS.items())
_WORD = re.compile(rf"(?<![^\W_])(?:{_ANY_WORD})(?![^\W_])", re.IGNORECASE)
_NIFTI = re.compile(r"\.nii(\.gz)?\Z", re.IGNORECASE)
_SERIAL = re.compile(r"\d+|(?!sri|mni)[a-z]+\d{2,}|(?:p|pt|pat|patient|case|sub|subject)\d", re.IGNORECASE)
_BIDS = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?((?:_[^\W_]+-[^\W_]+)*)_([^\W_]+)", re.IGNORECASE)
_BIDS_CASE = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?", re.IGNORECASE)
_BRATS_2023 = re.compile(r"(BraTS-([a-z]{3})-\d{5})-(\d{3})(?!\d)", re.IGNORECASE)
_BRATS_2017 = re.compile(r"BraTS(?:17|18|19)_([a-z0-9]+_[a-z0-9]+)_\d+", re.IGNORECASE)
_BRATS_2020 = re.compile(r"BraTS(?:20_(?:Training|Validation|Testing)|2021)_\d+", re.IGNORECASE)
_VISIT = re.compile(
    rf"(?:ses|session|visit|timepoint|tp|week|month|follow{_GAP}?up){_GAP}?\d+|ses-\w+|baseline|follow{_GAP}?up"
    rf"|(?:pre|post){_GAP}?op|(?:19|20)\d\d-?[01]\d-?[0-3]\d",
    re.IGNORECASE,
)
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]')
_MAX_NAME_BYTES = 180


@dataclass(frozen=True)
class FileName:
    case: str  # empty for a bare name such as FLAIR.nii.gz
    role: str | None  # a modality, LABEL, MASK or OTHER
    bids: bool = False


def nifti_stem(name: str) -> str | None:
    """`name` without its .nii or .nii.gz, or None if it has neither."""
    match = _NIFTI.search(name)
    return name[: match.start()] if match else None


def role_of(word: str) -> str | None:
    """The role that `word` names as a whole: a folder, a column, or a channel of dataset.json."""
    match = _WORD.fullmatch(word.strip())
    return match.lastgroup if match else None


def parse_stem(stem: str) -> FileName:
    """The last word that names a role decides. What follows it is a processing step, unless it is a serial number."""
    if bids := _BIDS.fullmatch(stem):
        subject, session, entities, suffix = bids.groups("")
        role = role_of(suffix) or OTHER
        if role == "t1" and re.search(r"_(ce-(?!no|pre|false)|acq-(ce|gd|gad|post))", entities, re.IGNORECASE):
            role = "t1ce"
        if role in (MASK, LABEL) and re.search(r"-(brain|[gw]m|csf)(_|$)", entities, re.IGNORECASE):
            role = OTHER
        return FileName(subject + session, role, bids=True)
    words = list(_WORD.finditer(stem))
    if not words:
        return FileName(stem, None)
    last = words[-1]
    before = stem[: last.start()].rstrip(_SEPARATORS)
    serials = [word for word in re.split(_GAP, stem[last.end() :]) if _SERIAL.fullmatch(word)]
    return FileName("_".join(filter(None, [before, *serials])), last.lastgroup)


def parse_channels(channels: str | Sequence[str]) -> tuple[str, ...]:
    """Modalities from `--channels`. A volume that we do not use may be named `-`."""
    words = [word.strip() for word in (channels.split(",") if isinstance(channels, str) else channels)]
    roles = tuple("-" if word == "-" else role_of(word) or "" for word in words)
    named = [role for role in roles if role != "-"]
    if not named or not set(named) <= set(MODALITIES) or len(set(named)) < len(named):
        raise InputError(
            f"--channels {','.join(words)} is not a channel order. Name each of {', '.join(MODALITIES)} at most once, "
            "as in --channels flair,t1,t1ce,t2, with - for a channel to skip."
        )
    return roles


def is_brats(case: str) -> bool:
    return any(pattern.search(case) for pattern in (_BRATS_2023, _BRATS_2017, _BRATS_2020))


def is_visit(folder: str) -> bool:
    """Whether a folder is named after a time point, so that the patient is the folder above it."""
    return bool(_VISIT.fullmatch(folder))


def patient_of(case: str) -> tuple[str, str] | None:
    """The patient and the kind of id, if the case's id names one. 2017, 2018 and 2019 share their patients."""
    if match := _BRATS_2023.search(case):
        return match[1].upper(), "BraTS id"
    if match := _BRATS_2017.search(case):
        return "BRATS_" + re.sub(r"^TCIA\d+", "TCIA", match[1].upper()), "BraTS id"
    if match := _BRATS_2020.search(case):
        return match[0].upper(), "BraTS id"
    if match := _BIDS_CASE.fullmatch(case):
        return match[1].lower(), "BIDS id"
    return None


def implied_scheme(case: str, path: str) -> str | None:
    """The label scheme of the release that the case's id belongs to. Where releases share ids, the path must tell."""
    match = _BRATS_2023.search(case)
    if not match:
        return "brats2021" if is_brats(case) else None
    years = re.findall(r"brats[^/\d]{0,8}(202[3-9])(?!\d)", path, re.IGNORECASE)
    later = bool(years) and years[-1] != "2023"
    challenge = match[2].upper()
    if challenge == "PED":
        return "brats2024-ped" if later else "brats2023" if years else None
    after_treatment = challenge == "GLI" and int(match[3]) >= 100
    return "brats2024" if after_treatment or (later and challenge == "MET") else "brats2023"


def safe_name(text: str) -> str:
    """`text` as a file name that is valid on any system."""
    name = _UNSAFE.sub("_", text).strip(". ") or "case"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}_{_short_hash(text)}"
    return name


def unique_names(cases: Sequence[tuple[Sequence[str], str]]) -> list[str]:
    """A file name for each distinct (folders, id): the id, with its folders in front only where ids clash."""
    names = [safe_name(case) for _, case in cases]
    for hashed in (False, True):
        counts = Counter(map(folded, names))
        for index, (folders, case) in enumerate(cases):
            if counts[folded(names[index])] > 1:
                parts = [*(folder for folder in folders if folded(folder) != folded(case)), case]
                names[index] = safe_name("_".join([*parts, _short_hash(repr((folders, case)))] if hashed else parts))
    return names


def folded(name: str) -> str:
    """Equal for names that some file system would take for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
