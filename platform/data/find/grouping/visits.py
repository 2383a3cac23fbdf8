"""Tell visits called T1 and T2 from the sequences of those names, by the files around them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from omtseg.config.sequences import GAP, GLIOMA_SEQUENCES
from omtseg.data.find import names

_T1_OR_T2 = re.compile(r"(?<![^\W_])t[12](?![^\W_])", re.IGNORECASE)
_ENDS_IN_T1_OR_T2 = re.compile(rf"{GAP}t[12]\Z", re.IGNORECASE)
# A folder t1/ may well hold the T1CE too, and t2/ the FLAIR. These sequences it would not hold.
_FOREIGN = {"t1": {"t2", "flair"}, "t2": {"t1", "t1ce"}}


class VisitFolder(str):
    """The name of a folder T1 or T2 that holds a visit, and so gives its files no role."""


def folder_role(folder: str, further: tuple[str, ...] = ()) -> str | None:
    return None if isinstance(folder, VisitFolder) else names.role_of(folder, further)


def mark_visit_folders(listing: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """`listing`, which gives each path's folders and name, with a VisitFolder for each T1 or T2 that is a visit.

    They are visits where one holds a sequence that is foreign to it, or has a T0 or a T3 beside it. Beside a
    folder such as flair/ they are sequences, whatever has strayed into them.
    """
    depths: dict[tuple[str, ...], set[int]] = defaultdict(set)  # of the visits below each folder
    of_sequences = set()
    for parts in listing.values():
        for depth, folder in enumerate(map(str.lower, parts[:-1])):
            if folder in ("t0", "t3") or (folder in _FOREIGN and _sure_role(parts) in _FOREIGN[folder]):
                depths[_owner(parts[:depth])].add(depth)
            elif folder not in _FOREIGN and names.role_of(folder) in GLIOMA_SEQUENCES:
                of_sequences.add((_owner(parts[:depth]), depth))
    for owner, depth in of_sequences:
        depths.get(owner, set()).discard(depth)
    marked = dict(listing)
    for path, parts in listing.items() if depths else ():
        for depth, folder in enumerate(parts[:-1]):
            if folder.lower() in _FOREIGN and (known := depths.get(_owner(parts[:depth]))):
                is_label = _sure_role(parts) in (names.LABEL, names.MASK)  # labels/ makes its visits deeper
                if depth in known or is_label:
                    marked[path] = [*parts[:depth], VisitFolder(folder), *parts[depth + 1 :]]
                    break
    return marked


def visit_ids(listing: Mapping[str, list[str]], further: tuple[str, ...]) -> set[str]:
    """The folded ids such as p7_t1 that are cases: each has several sequences, one of them foreign to its last word."""
    sequences = defaultdict(set)
    for *folders, name in listing.values():
        stem = names.image_stem(name) or ""
        if not _T1_OR_T2.search(stem):
            continue
        parsed = names.parse_stem(stem, further)
        if _ENDS_IN_T1_OR_T2.search(parsed.case):
            sequences[names.folded(parsed.case)].add(parsed.role)
        elif _ENDS_IN_T1_OR_T2.search(stem):
            sequences[names.folded(stem)].update(folder_role(folder, further) for folder in folders)
    known = {*GLIOMA_SEQUENCES, *further}
    return {case for case, roles in sequences.items() if len(roles & known) > 1 and roles & _FOREIGN[case[-2:]]}


def parse_stem(stem: str, further: tuple[str, ...], ids: Collection[str]) -> names.FileName:
    """As `names.parse_stem`, but no word of one of `ids` names a role: p7_T2_flair may be the FLAIR of p7_T2."""
    for word in _T1_OR_T2.finditer(stem) if ids else ():
        if names.folded(case := stem[: word.end()]) in ids:
            rest = names.parse_stem(stem[word.end() + 1 :], further)
            return names.FileName("_".join(filter(None, [case, rest.case])), rest.role)
    return names.parse_stem(stem, further)


def _sure_role(parts: list[str]) -> str | None:
    """The role that a path gives by words that cannot be visits."""
    stem = names.image_stem(parts[-1])
    if stem is None:
        return None
    own = None if _ENDS_IN_T1_OR_T2.search(stem) else names.parse_stem(stem).role
    by_folders = (names.role_of(folder) for folder in reversed(parts[:-1]) if folder.lower() not in _FOREIGN)
    return own or next(filter(None, by_folders), None)


def _owner(folders: list[str]) -> tuple[str, ...]:
    return tuple(folder for folder in folders if not names.role_of(folder))
