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


class Owners:
    """A file goes with the case of its id, or else of its folder."""

    def __init__(self, cases: Sequence[Group], further: tuple[str, ...]) -> None:
        self._further = further
        self._by_id: dict[str, set[int]] = defaultdict(set)
        self._by_folder: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for index, case in enumerate(cases):
            for spelling in (names.folded(case.case), names.bare_id(case.case)):
                self._by_id[spelling].add(index)
            self._by_folder[case.folders].add(index)
        self._case_folders = {folders[:end] for folders in self._by_folder for end in range(len(folders) + 1)}

    def of(self, stem: str, parts: list[str]) -> tuple[set[int], str]:
        """The indices of a file's cases, and the words of its path that describe the file itself."""
        *above, name = parts
        folders = tuple(folder for folder in above if not layout.sorts_files(folder, self._further))
        depth = max(end for end in range(len(folders) + 1) if end == 0 or folders[:end] in self._case_folders)
        case_id = next((text for text in _starts([stem, *reversed(above)]) if text in self._by_id), "")
        # Words in the case's id, and in folders that also hold scans, say nothing about this file.
        words = names.folded("/".join([*(folder for folder in above if folder not in folders[:depth]), name]))
        bearers, neighbours = self._by_id.get(case_id, set()), self._by_folder.get(folders[:depth], set())
        owners = bearers & neighbours or bearers or (neighbours if len(neighbours) == 1 else set())
        return owners, words.replace(case_id, "") if case_id else words


def find_unused_labels(
    listing: Mapping[str, list[str]], cases: Sequence[Group], further: tuple[str, ...]
) -> UnusedLabels:
    """`listing` gives each path's folders and name."""
    used = {path for case in cases for role, paths in case.files.items() for path in paths if role != names.UNNAMED}
    used |= {path for case in cases if not case.named for path in case.files.get(names.UNNAMED, [])}
    cases_of = Owners(cases, further)
    unused = UnusedLabels([[] for _ in cases], [])
    for path, parts in listing.items():
        stem = None if path in used else names.image_stem(parts[-1]) or names.unread_stem(parts[-1])
        if stem is None:
            continue
        owners, words = cases_of.of(stem, parts)
        if not (names.is_slicer_label(parts[-1]) or names.hints_at_label(words)):
            continue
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
