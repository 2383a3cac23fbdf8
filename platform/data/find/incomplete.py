"""Tell a case that lacks a sequence from one whose scan is misnamed, unreadable, or taken for another case's.

Where every sequence is required, such faults show as a missing file. Where any subset will do, they would not show.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from omtseg.config.sequences import GAP
from omtseg.data.find import names
from omtseg.data.find.grouping import layout
from omtseg.data.find.grouping.layout import Group
from omtseg.data.find.grouping.unused_labels import Owners
from omtseg.data.find.patient_words import VISIT

_BY_MANIFEST = "or list the files in a CSV manifest"
_SIDECAR = re.compile(r"\.(json|txt|csv|tsv|xml|ya?ml|md|log|pdf|html|png|jpe?g|gif|svg|mat|tfm|h5|bvec|bval)\Z", re.I)
_UNKNOWN_SUFFIX = re.compile(r"\.(nii\b.*|[^.]*)\Z", re.IGNORECASE)


def find_doubts(
    listing: Mapping[str, list[str]], cases: Sequence[Group], wanted: Sequence[str], further: tuple[str, ...]
) -> list[str | None]:
    """For each case, why the sequences that it lacks may not really be missing. `listing` is the folder's."""
    missing = [[name for name in wanted if name not in case.files] if case.named else [] for case in cases]
    doubts: list[str | None] = [None] * len(cases)
    if not any(missing):
        return doubts
    for index, other in _pieces(cases, further).items():
        if missing[index]:
            doubts[index] = (
                f"{cases[index].first_file} and {cases[other].first_file} seem to be one case's scans, but their names "
                f"do not say so. Give one case's files one id, as in p7_flair.nii.gz and p7_t1.nii.gz, {_BY_MANIFEST}."
            )
    used = {path for case in cases for role, paths in case.files.items() for path in paths if role != names.UNNAMED}
    owners = Owners(cases, further)
    for path, parts in listing.items():
        if path in used or _SIDECAR.search(parts[-1]):
            continue
        found, words = owners.of(names.image_stem(parts[-1]) or _UNKNOWN_SUFFIX.sub("", parts[-1]), parts)
        for index in found:
            if missing[index] and (doubt := _stray(path, parts, words, missing[index], further)):
                doubts[index] = doubts[index] or doubt
    return doubts


def is_something_else(words: str, further: Collection[str] = ()) -> bool:
    """Whether a file's or a column's name says that it is a mask, or a sequence other than the usual four."""
    others = (*names.COMMON_SEQUENCES, *further, "t2*", "dti", "bold", "localizer", "scout", "mask")
    return names.names_a_mask(words) or any(word in others for word in re.split(rf"{GAP}|/", words.lower()))


def _stray(path: str, parts: list[str], words: str, missing: list[str], further: tuple[str, ...]) -> str | None:
    """`words` are those of the path that are not the case's own."""
    stem = names.image_stem(parts[-1])
    if stem is None:
        role = names.parse_stem(_UNKNOWN_SUFFIX.sub("", parts[-1]), further).role
        role = role or next(filter(None, (names.role_of(folder, further) for folder in parts[-2:-1])), None)
        if role not in missing:
            return None
        return f"{path} seems to be the {role} scan, but omtseg does not read that kind of file. Save it as .nii.gz."
    parsed = names.parse_stem(stem, further)
    if parsed.bids:  # which has dozens of suffixes
        may_be_meant = any(names.is_one_slip(stem.rpartition("_")[2].lower(), name) for name in missing)
    else:
        may_be_meant = parsed.role is None
    if not may_be_meant or is_something_else(words, further):
        return None
    return (
        f"{path} has no sequence in its name, and may be the missing {' or '.join(missing)} scan. If it is, name it "
        f"like the others, {_BY_MANIFEST}. If it is not, move it out of the data set."
    )


def _pieces(cases: Sequence[Group], further: tuple[str, ...]) -> dict[int, int]:
    """The cases that look like a piece of another, each with that other.

    Pieces share no sequence. They are alone in a folder, or differ only in words that name no visit, or belong to a
    data set in which no two sequences ever meet.
    """
    named = {index: case for index, case in enumerate(cases) if case.named}
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, case in named.items():
        # In p7/ax_flair/scan_flair.nii.gz the inner folder is the series, and not the case.
        folders = tuple(name for name in case.folders if names.parse_stem(name, further).role not in case.named)
        visits = tuple(VISIT.findall(case.case.lower()))
        alike[folders, visits].append(index)
        alike[folders, visits, tuple(number.lstrip("0") for number in re.findall(r"\d+", case.case))].append(index)
    pieces: dict[int, int] = {}
    for indices in alike.values():
        sequences = [sequence for index in indices for sequence in cases[index].named]
        is_disjoint = len(indices) > 1 and len(sequences) == len(set(sequences))
        if is_disjoint and not layout.are_other_cases([cases[index].case for index in indices]):
            pieces |= dict(zip(indices, [*indices[1:], indices[0]], strict=True))
    if all(len(case.named) == 1 for case in named.values()):
        first_with = {case.named[0]: index for index, case in reversed(named.items())}
        for index, case in named.items():
            other = next((first for sequence, first in first_with.items() if sequence not in case.named), None)
            if other is not None and not layout.are_other_cases([case.case, cases[other].case]):
                pieces.setdefault(index, other)
    return pieces
