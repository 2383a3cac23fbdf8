"""What is known about public data sets: their ids, their label schemes, and which of their files to read."""

import re
from dataclasses import dataclass
from enum import IntEnum

from omtseg.config.schemes import SCHEMES
from omtseg.config.task import Task


@dataclass(frozen=True)
class Release:
    name: str
    id_pattern: str  # its first group is the patient
    scheme: str
    label_word: str = ""  # where others publish labels for these ids too, the scheme holds only for files with it


_BRATS_2023 = r"(BraTS-(?P<challenge>[a-z]{3})-\d{5})-(?P<visit>\d{3})(?!\d)"
RELEASES = (
    Release("BraTS", _BRATS_2023, "brats2023"),
    Release("BraTS", r"(BraTS-MEN-RT-\d{4})(?!\d)", "binary"),
    Release("BraTS", r"(BraTS-GoAT-\d{5})", "brats2023"),
    Release("BraTS", r"(BraTS(?:17|18|19)_[a-z0-9]+_[a-z0-9]+)_\d+", "brats2021"),
    Release("BraTS", r"(BraTS(?:20_(?:Training|Validation|Testing)|2021)_\d+)", "brats2021"),
    Release("FeTS", r"(FeTS(?:21_(?:Training|Validation|Testing)|202[12])_\d{3,})", "brats2021"),
    Release("UCSF-PDGM", r"(UCSF-PDGM-\d{3,4})(?!\d)", "brats2021", "tumor_segmentation"),
    Release("UPenn-GBM", r"(UPENN-GBM-\d{5})(?!\d)", "brats2021", "_segm"),
    Release("TCGA", r"(TCGA-[a-z0-9]{2}-[a-z0-9]{4})(?![a-z0-9])", "brats2021", "glistrboost"),
)
_IDS = [(re.compile(release.id_pattern, re.IGNORECASE), release) for release in RELEASES]

# Until its third version, UCSF-PDGM gave six follow-up scans patient numbers of their own.
_UCSF_FOLLOW_UPS = {138: 429, 175: 396, 181: 409, 278: 431, 289: 391, 315: 433}

_LUMIERE_TOOLS = ("DeepBraTumIA-segmentation", "HD-GLIO-AUTO-segmentation")
_LUMIERE_ATLAS = re.compile(r"DeepBraTumIA-segmentation/atlas/(skull_strip/[^/]+|segmentation/seg_mask\.nii(\.gz)?)\Z")
# Working folders of CaPTk and of the FeTS tool, which hold each network's input and output.
_WORKING_FOLDER = re.compile(r"dmOut(_\w+)?|SegmentationsForQC")


class Rank(IntEnum):
    """Of several versions of one scan or label, the lowest is read."""

    PREFERRED = 0
    ORDINARY = 1
    AUTOMATIC = 2  # a label that a program made and nobody corrected
    UNSTRIPPED = 3
    UNREGISTERED = 4


_RANKS = [
    (re.compile(rf"(?:{pattern})\Z", re.IGNORECASE), rank)
    for pattern, rank in (
        (r"UCSF-PDGM-.+_bias", Rank.PREFERRED),
        (r"_automated_approx_segm|_GlistrBoost|brainTumorMask_SRI|atlas/segmentation/seg_mask", Rank.AUTOMATIC),
        (r"_unstripped|_to_SRI", Rank.UNSTRIPPED),
        (r"_(raw|rai|rai_n4)", Rank.UNREGISTERED),
    )
]


def rank_of(path_stem: str) -> Rank:
    """The rank of a file, from its path without the suffix."""
    name = path_stem.rpartition("/")[2]
    text = path_stem if name == "seg_mask" else name
    return next((rank for pattern, rank in _RANKS if pattern.search(text)), Rank.ORDINARY)


def plain_acquisitions(paths: list[str]) -> list[str]:
    """`paths` without each BIDS file such as sub-01_acq-cest_T1w whose plain sub-01_T1w is among them."""
    stems = [path.rpartition("/")[2].partition(".")[0].lower() for path in paths]
    plain = {stem for stem in stems if "_acq-" not in stem}
    return [
        path
        for path, stem in zip(paths, stems, strict=True)
        if stem in plain or re.sub(r"_acq-[^\W_]+", "", stem) not in plain
    ]


def patient_of(case: str) -> tuple[str, str] | None:
    """The patient and the kind of id, if `case` holds a release's id."""
    for pattern, release in _IDS:
        if match := pattern.search(case):
            patient = match[1].upper()
            if release.name == "UCSF-PDGM":
                number = int(patient.rpartition("-")[2])
                patient = f"UCSF-PDGM-{_UCSF_FOLLOW_UPS.get(number, number):04d}"
            # BraTS 2017, 2018 and 2019 share their patients, and differ in how they number TCIA's sites.
            patient = re.sub(r"^BRATS1[789]_(?:(TCIA)\d+)?", r"BRATS_\1", patient)
            return patient, f"{release.name} id"
    return None


def implied_scheme(case: str, path: str) -> Task | None:
    """The scheme of the label file `path`, from its case's id. Where releases share ids, a folder must tell."""
    name = _scheme_name(case, path)
    return SCHEMES[name] if name else None


def _scheme_name(case: str, path: str) -> str | None:
    if _LUMIERE_ATLAS.search(path):
        return "lumiere"
    match = re.search(_BRATS_2023, case, re.IGNORECASE)
    if not match:
        name = path.rpartition("/")[2].lower()
        fitting = (release for pattern, release in _IDS if pattern.search(case) and release.label_word in name)
        return next((release.scheme for release in fitting), None)
    challenge = match["challenge"].upper()
    folders = path.split("/")[:-1]
    if challenge == "PED":
        # The two paediatric schemes give the same values other meanings, so only the release's own folder counts.
        own = [folder for folder in folders if re.search(r"(?<![a-z])(peds?|pa?ediatrics?)(?![a-z])", folder.lower())]
        year = _release_year(own)
        if year is None:
            return None
        return "brats2023" if year == 2023 else "brats2024-ped"
    after_treatment = challenge == "GLI" and int(match["visit"]) >= 100
    has_cavities = challenge == "MET" and (_release_year(folders) or 2023) > 2023
    return "brats2024" if after_treatment or has_cavities else "brats2023"


def _release_year(folders: list[str]) -> int | None:
    years = re.findall(r"brats[^/\d]{0,12}(202[3-9])(?!\d)", "/".join(folders), re.IGNORECASE)
    return int(years[-1]) if years else None


def plain_layout(listing: dict[str, list[str]]) -> dict[str, list[str]]:
    """`listing`, which gives each path's folders and name, without the folders that releases' tools add.

    LUMIERE has each visit three times. Only DeepBraTumIA's atlas space has all sequences and a label of three tissues
    on one grid, so those files stand in for the visit's own.
    """
    visits = {}
    for path, parts in listing.items():
        if _LUMIERE_ATLAS.search("/".join(parts[-4:])):
            visits[path] = tuple(parts[:-4])
    replaced = set(visits.values())
    plain = {}
    for path, parts in listing.items():
        tool = next((at for at, part in enumerate(parts) if part in _LUMIERE_TOOLS), len(parts) - 1)
        if path in visits:
            plain[path] = [*visits[path], parts[-1].replace("seg_mask", "seg")]
        elif tuple(parts[:tool]) in replaced and (tool < len(parts) - 1 or _is_lumiere_scan(parts[-1])):
            continue
        elif not any(map(_WORKING_FOLDER.fullmatch, parts[:-1])):
            plain[path] = parts
    return plain


def _is_lumiere_scan(name: str) -> bool:
    return name.partition(".")[0] in ("CT1", "T1", "T2", "FLAIR")
