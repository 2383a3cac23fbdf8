"""What the names of files, folders and cases say: the sequence, the label and the case."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from omtseg.config.sequences import GAP, GLIOMA_SEQUENCES, SPELLINGS, sequence_named
from omtseg.errors import InputError

LABEL = "label"
MASK = "mask"  # a label, unless the case has a file that says so more clearly
OTHER = "other"  # an image that is certainly neither a sequence of ours nor a label
UNNAMED = "unnamed"  # a file whose name gives no sequence: a 4D scan, or a prediction
SKIPPED = "-"  # a channel that is not read

# Other sequences that are common enough to be recognised where nothing declares them.
COMMON_SEQUENCES = ("adc", "asl", "cbf", "cbv", "ct", "dwi", "fa", "pd", "pet", "rcbv", "swi", "t2s", "t2star")

_SEPARATORS = "-_. "
_FSL_FAST = r"pveseg|pve_\d|mixeltype"  # maps of healthy tissue, named after their scan
_WORDS = {
    **SPELLINGS,
    OTHER: rf"(?:brain|bet|head|parenchyma){GAP}?(?:mask|seg(?:mentation)?)|prob(?:s|ability|abilities)?|{_FSL_FAST}",
    LABEL: (
        rf"(?:tumou?r{GAP}?)?(?:d?seg|segm|segs|segmentations?|labels?)|gt|(?:ground{GAP}?)?truth"
        r"|automated(?:_approx)?_segm|glistrboost|braintumormask"  # UPenn-GBM, TCGA and CaPTk
    ),
    MASK: rf"(?:(?:tumou?r|lesion){GAP}?)?masks?|gtv",
}
_ANY_WORD = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _WORDS.items())
_IMAGE_SUFFIX = re.compile(r"\.(nii(\.gz)?|(seg\.)?(nrrd|nhdr)|mha|mhd)\Z", re.IGNORECASE)
_UNREAD_SUFFIX = re.compile(r"\.(mg[hz]|img(\.gz)?|mnc|dcm|np[yz]|gipl(\.gz)?|nii\.(zip|bz2|zst))\Z", re.IGNORECASE)
_LABEL_HINT = re.compile(
    r"seg|label|mask|annot|contour|delineat|outline|tumou?r|lesion|truth|manual|o?edema|necro|enhancing"
    r"|(?<![a-z])(?:rois?|vois?|[gcp]tv|gt|wt|tc|et|core|whole|ref|reference)(?![a-z])",
    re.IGNORECASE,
)
_NOT_TUMOUR = re.compile(
    r"(?:brain|bet|head|skull|parenchyma|tissue|ventricles?)[-_. ]?(?:mask|seg)"
    rf"|{_FSL_FAST}|(?<![a-z])(?:prob|pred)|(?<![a-z])(?:[gw]m|csf)(?![a-z])",
    re.IGNORECASE,
)
# Words that say how a file was made, and not whose it is.
_QUALIFIER = re.compile(
    rf"(?:{GAP}(?:brain|final|manual|corrected|expert|tumou?r|{'|'.join(SPELLINGS.values())}))+\Z",
    re.IGNORECASE,
)
_BIDS_CONTRAST = re.compile(
    r"_(?:ce-(?!no|pre|false)|acq-(?:ce|gd|gad(?:o[a-z]*)?|post(?:gd|gad[a-z]*|contrast|ce)?)(?![a-z]))", re.IGNORECASE
)
_SERIAL = re.compile(r"\d+|(?!sri|mni)[a-z]+\d{2,}|(?:p|pt|pat|patient|case|sub|subject)\d", re.IGNORECASE)
_BIDS = re.compile(r"(sub-[^\W_]+)(_ses-[^\W_]+)?((?:_[^\W_]+-[^\W_]+)*)_([^\W_]+)", re.IGNORECASE)
_VISIT = re.compile(
    rf"(?:ses|session|visit|timepoint|tp|week|month|follow{GAP}?up){GAP}?\d+|ses-\w+|baseline|follow{GAP}?up"
    rf"|week-\d{{3}}-\d|(?:pre|post){GAP}?op|(?:19|20)\d\d-?[01]\d-?[0-3]\d"
    r"|(?:recurrence|relapse|progression)\d?",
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
    return bool(re.fullmatch(rf"prob{GAP}[\d_.-]+", stem, re.IGNORECASE))


def hints_at_label(text: str) -> bool:
    """Whether `text`, a part of a path, has a word that people use for a tumour's outline."""
    return bool(_LABEL_HINT.search(text)) and not _NOT_TUMOUR.search(text)


def names_a_mask(text: str) -> bool:
    """Whether `text` has a word for an outline or a map of anything: a tumour, the brain, or healthy tissue."""
    return bool(_LABEL_HINT.search(text) or _NOT_TUMOUR.search(text))


def bare_id(case: str) -> str:
    """The same for the ids in p7_brain_t1, p7_final_seg and p7_flair_seg."""
    return folded(_QUALIFIER.sub("", case))


def is_sequence_name(name: str) -> bool:
    """Whether `name` can be one sequence's, and is not several with a wrong separator."""
    several = sum(word in GLIOMA_SEQUENCES for word in map(sequence_named, name.split())) > 1
    return bool(re.fullmatch(r"[^\W_][^,;:\x00-\x1f]{0,79}", name)) and not several


def further_sequences(mentioned: Iterable[str]) -> tuple[str, ...]:
    """Those of the sequences that names are searched for only on request: all but FLAIR, T1, T1CE and T2."""
    further = {name for name in mentioned if re.search(r"[^\W\d_]", name) and role_of(name) is None}
    return tuple(sorted(further - {OTHER, UNNAMED}, key=lambda name: (-len(name), name)))


def role_of(word: str, further: tuple[str, ...] = ()) -> str | None:
    """The role that `word`, a folder or a column, names as a whole. `further` comes from `further_sequences`."""
    match = _role_words(further).fullmatch(word.strip())
    return _role(match, further) if match else None


@lru_cache(maxsize=32)
def _role_words(further: tuple[str, ...]) -> re.Pattern[str]:
    """Further sequences come first, so that t2_star is not T2."""
    spellings = (f"{GAP}?".join(map(re.escape, re.split(GAP, name))) for name in further)
    groups = "".join(f"(?P<further{at}>{spelling})|" for at, spelling in enumerate(spellings))
    return re.compile(rf"(?<![^\W_])(?:{groups}{_ANY_WORD})(?![^\W_])", re.IGNORECASE)


def _role(match: re.Match[str], further: tuple[str, ...]) -> str:
    group = str(match.lastgroup)
    return group if group in _WORDS else further[int(group.removeprefix("further"))]


def parse_stem(stem: str, further: tuple[str, ...] = ()) -> FileName:
    """The last word that names a role decides. What follows it is a processing step, unless it is a serial number."""
    if bids := _BIDS.fullmatch(stem):
        subject, session, entities, suffix = bids.groups("")
        role = role_of(suffix, further) or OTHER
        if role == "t1" and _has_contrast(entities):
            role = "t1ce"
        if role in (MASK, LABEL) and re.search(r"-(brain|[gw]m|csf)(_|$)", entities, re.IGNORECASE):
            role = OTHER
        return FileName(subject + session, role, bids=True)
    words = list(_role_words(further).finditer(stem))
    if not words:
        return FileName(stem, None)
    last, role = words[-1], _role(words[-1], further)
    before = stem[: last.start()].rstrip(_SEPARATORS)
    if (
        role in (LABEL, MASK)
        and len(words) > 1
        and words[-2].end() == len(before)
        and _role(words[-2], further) in further
    ):
        before = stem[: words[-2].start()].rstrip(_SEPARATORS)  # p7_adc_seg is the label of p7
        if role == MASK and last[0].lower() in ("mask", "masks"):
            role = OTHER  # a brain mask named after its scan
    serials = [word for word in re.split(GAP, stem[last.end() :]) if _SERIAL.fullmatch(word)]
    return FileName("_".join(filter(None, [before, *serials])), role)


def _has_contrast(entities: str) -> bool:
    """Whether BIDS entities name a contrast agent. A capital starts a word, so acq-ceMPRAGE does and acq-cest not."""
    return bool(_BIDS_CONTRAST.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", entities)) or _BIDS_CONTRAST.search(entities))


def parse_channels(channels: str | Sequence[str]) -> tuple[str, ...]:
    """Sequences from `--channels`. A volume that is not to be read may be named `-`."""
    words = [word.strip() for word in (channels.split(",") if isinstance(channels, str) else channels)]
    order = tuple(map(sequence_named, words))
    named = [name for name in order if name != SKIPPED]
    if not named or not all(map(is_sequence_name, named)) or len(set(named)) < len(named):
        raise InputError(
            f"--channels {','.join(words)} is not a channel order. Name each sequence at most once, "
            "as in --channels flair,t1,t1ce,t2, with - for a channel to skip."
        )
    return order


def refuse_misspelt(channels: Sequence[str], declared: Collection[str]) -> None:
    """Refuse a channel that is one slip from one of the usual four, if that is missing and nothing declares it."""
    missing = [name for name in GLIOMA_SEQUENCES if name not in channels]
    for channel in channels:
        if channel in (*GLIOMA_SEQUENCES, *COMMON_SEQUENCES, "t2*", *declared):
            continue
        if meant := [name for name in missing if is_one_slip(channel, name)]:
            raise InputError(
                f"--channels names {channel}, which is no known sequence. Did you mean {' or '.join(meant)}? "
                f"If {channel} is right, list it under `sequences` in a file for --labels."
            )


def is_one_slip(typed: str, meant: str) -> bool:
    """Whether one character was added, left out or replaced, or two neighbours were swapped."""
    while typed and typed[:1] == meant[:1]:
        typed, meant = typed[1:], meant[1:]
    swapped = typed[:2][::-1] + typed[2:]
    return meant in (typed[1:], swapped) or meant[1:] in (typed, typed[1:])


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
