"""What the names of files, folders and cases say: the sequence, the label and the case."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.errors import InputError

LABEL = "label"
MASK = "mask"  # a label, unless the case has a file that says so more clearly
OTHER = "other"  # an image that is certainly neither a sequence of ours nor a label

_GAP = r"[-_. ]"
_SEPARATORS = "-_. "
_T1 = rf"t1(?:w|wi|{_GAP}?weighted)?"
# Tried in this order, so that "t1_ce" is not T1 and "t2_flair" is not T2.
_WORDS = {
    "flair": rf"(?:t2w?{_GAP}?)?flair|fla|t2f|fl(?=_(?:to_sri|rai|raw))",
    "t1ce": rf"{_T1}{_GAP}?(?:\+?c|ce|gd|gado?|km|post(?:{_GAP}?(?:contrast|gad))?|contrast)|(?:ce|gd){_GAP}?{_T1}|ct1",
    "t1": rf"{_T1}(?:{_GAP}?(?:n|native|pre(?:{_GAP}?contrast)?))?",
    "t2": rf"t2(?:w|wi|{_GAP}?weighted)?",
    OTHER: rf"(?:brain|bet|head|parenchyma){_GAP}?(?:mask|seg(?:mentation)?)|prob(?:s|ability|abilities)?",
    LABEL: (
        rf"(?:tumou?r{_GAP}?)?(?:d?seg|segm|segs|segmentations?|labels?)|gt|(?:ground{_GAP}?)?truth"
        r"|automated(?:_approx)?_segm|glistrboost|braintumormask"  # UPenn-GBM, TCGA and CaPTk
    ),
    MASK: rf"(?:(?:tumou?r|lesion){_GAP}?)?masks?",
}
_ANY_WORD = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _WORDS.items())
_WORD = re.compile(rf"(?<![^\W_])(?:{_ANY_WORD})(?![^\W_])", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"\.(nii(\.gz)?|(seg\.)?(nrrd|nhdr)|mha|mhd)\Z", re.IGNORECASE)
_UNREAD_SUFFIX = re.compile(r"\.(mg[hz]|img(\.gz)?|mnc|dcm|np[yz]|gipl(\.gz)?|nii\.(zip|bz2|zst))\Z", re.IGNORECASE)
_LABEL_HINT = re.compile(
    r"seg|label|mask|annot|contour|delineat|outline|tumou?r|lesion|truth|manual|o?edema|necro|enhancing"
    r"|(?<![a-z])(?:rois?|vois?|[gcp]tv|gt|wt|tc|et|core|whole|ref|reference)(?![a-z])",
    re.IGNORECASE,
)
_NOT_TUMOUR = re.compile(
    r"(?:brain|bet|head|skull|parenchyma|tissue|ventricles?)[-_. ]?(?:mask|seg)"
    r"|(?<![a-z])(?:prob|pred)|(?<![a-z])(?:[gw]m|csf)(?![a-z])",
    re.IGNORECASE,
)
# Words that say how a file was made, and not whose it is.
_QUALIFIER = re.compile(
    rf"(?:{_GAP}(?:brain|final|manual|corrected|expert|tumou?r|{'|'.join(_WORDS[role] for role in GLIOMA_SEQUENCES)}))+\Z",
    re.IGNORECASE,
)
_BIDS_CONTRAST = re.compile(
    r"_(?:ce-(?!no|pre|false)|acq-(?:ce|gd|gad(?:o[a-z]*)?|post(?:gd|gad[a-z]*|contrast|ce)?)(?![a-z]))", re.IGNORECASE
)
_SERIAL = re.compile(r"\d+|(?!sri|mni)[a-z]+\d{2,}|(?:p|pt|pat|patient|case|sub|subject)\d", re.IGNORECASE)
_BIDS = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?((?:_[^\W_]+-[^\W_]+)*)_([^\W_]+)", re.IGNORECASE)
_VISIT = re.compile(
    rf"(?:ses|session|visit|timepoint|tp|week|month|follow{_GAP}?up){_GAP}?\d+|ses-\w+|baseline|follow{_GAP}?up"
    rf"|week-\d{{3}}-\d|(?:pre|post){_GAP}?op|(?:19|20)\d\d-?[01]\d-?[0-3]\d",
    re.IGNORECASE,
)
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]')
_MAX_NAME_BYTES = 180


@dataclass(frozen=True)
class FileName:
    case: str  # empty for a bare name such as FLAIR.nii.gz
    role: str | None  # a modality, LABEL, MASK or OTHER
    bids: bool = False


def image_stem(name: str) -> str | None:
    """`name` without its suffix, or None if that is not the suffix of an image that omtseg reads."""
    match = _IMAGE_SUFFIX.search(name)
    return name[: match.start()] if match else None


def unread_stem(name: str) -> str | None:
    """`name` without its suffix, if it is a volume in a format that omtseg does not read."""
    match = _UNREAD_SUFFIX.search(name)
    return name[: match.start()] if match else None


def is_nifti(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def is_slicer_label(name: str) -> bool:
    return name.lower().endswith((".seg.nrrd", ".seg.nhdr"))


def is_prob_id(stem: str) -> bool:
    """Whether `stem` is an id such as PROB-002, if the file is known not to hold probabilities."""
    return bool(re.fullmatch(rf"prob{_GAP}[\d_.-]+", stem, re.IGNORECASE))


def hints_at_label(text: str) -> bool:
    """Whether `text`, a part of a path, has a word that people use for a tumour's outline."""
    return bool(_LABEL_HINT.search(text)) and not _NOT_TUMOUR.search(text)


def bare_id(case: str) -> str:
    """The same for the ids in p7_brain_t1, p7_final_seg and p7_flair_seg."""
    return folded(_QUALIFIER.sub("", case))


def role_of(word: str) -> str | None:
    """The role that `word` names as a whole: a folder, a column, or a channel of dataset.json."""
    match = _WORD.fullmatch(word.strip())
    return match.lastgroup if match else None


def parse_stem(stem: str) -> FileName:
    """The last word that names a role decides. What follows it is a processing step, unless it is a serial number."""
    if bids := _BIDS.fullmatch(stem):
        subject, session, entities, suffix = bids.groups("")
        role = role_of(suffix) or OTHER
        if role == "t1" and _has_contrast(entities):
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


def _has_contrast(entities: str) -> bool:
    """Whether BIDS entities name a contrast agent. A capital starts a word, so acq-ceMPRAGE does and acq-cest not."""
    return bool(_BIDS_CONTRAST.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", entities)) or _BIDS_CONTRAST.search(entities))


def parse_channels(channels: str | Sequence[str]) -> tuple[str, ...]:
    """Modalities from `--channels`. A volume that we do not use may be named `-`."""
    words = [word.strip() for word in (channels.split(",") if isinstance(channels, str) else channels)]
    roles = tuple("-" if word == "-" else role_of(word) or "" for word in words)
    named = [role for role in roles if role != "-"]
    if not named or not set(named) <= set(GLIOMA_SEQUENCES) or len(set(named)) < len(named):
        raise InputError(
            f"--channels {','.join(words)} is not a channel order. Name each of {', '.join(GLIOMA_SEQUENCES)} at most once, "
            "as in --channels flair,t1,t1ce,t2, with - for a channel to skip."
        )
    return roles


def is_visit(folder: str) -> bool:
    """Whether a folder is named after a time point, so that it does not name a case by itself."""
    return bool(_VISIT.fullmatch(folder))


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
