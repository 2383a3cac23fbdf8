"""Find the files that look like labels and that no case uses, so that none is ignored without a word."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omtseg.data.find import names
from omtseg.data.find.grouping import layout
from omtseg.data.find.grouping.layout import Group


@dataclass(frozen=True)
class UnusedLabels:
    by_case: list[list[str]]  # in the order of the cases
    ownerless: list[str]


def find_unused_labels(
    listing: Mapping[str, list[str]], cases: Sequence[Group], further: tuple[str, ...]
) -> UnusedLabels:
    """`listing` gives each path's folders and name. A file goes with the case of its id, or else of its folder."""
    used = {path for case in cases for role, paths in case.files.items() for path in paths if role != names.UNNAMED}
    used |= {path for case in cases if not case.named for path in case.files.get(names.UNNAMED, [])}
    by_id, by_folder = defaultdict(set), defaultdict(set)
    for index, case in enumerate(cases):
        for spelling in (names.folded(case.case), names.bare_id(case.case)):
            by_id[spelling].add(index)
        by_folder[case.folders].add(index)
    case_folders = {folders[:end] for folders in by_folder for end in range(len(folders) + 1)}

    unused = UnusedLabels([[] for _ in cases], [])
    for path, (*above, name) in listing.items():
        stem = None if path in used else names.image_stem(name) or names.unread_stem(name)
        if stem is None:
            continue
        folders = tuple(folder for folder in above if not layout.sorts_files(folder, further))
        depth = max(end for end in range(len(folders) + 1) if end == 0 or folders[:end] in case_folders)
        case_id = next((text for text in _starts([stem, *reversed(above)]) if text in by_id), "")
        # Words in the case's id, and in folders that also hold scans, say nothing about this file.
        words = names.folded("/".join([*(folder for folder in above if folder not in folders[:depth]), name]))
        if not (names.is_slicer_label(name) or names.hints_at_label(words.replace(case_id, "") if case_id else words)):
            continue
        bearers, neighbours = by_id.get(case_id, set()), by_folder.get(folders[:depth], set())
        owners = bearers & neighbours or bearers or (neighbours if len(neighbours) == 1 else set())
        for index in owners:
            unused.by_case[index].append(path)
        if not owners:
            unused.ownerless.append(path)
    return unused


def _starts(parts: list[str]) -> list[str]:
    """Each part, and each of its beginnings up to a separator, longest first."""
    return [
        part[: end.start()]
        for part in map(names.folded, parts)
        for end in reversed(list(re.finditer(r"[-_. ]|\Z", part)))
    ]
