"""Group a folder's images into cases, by their paths alone.

A file belongs to the case (folders, id). Folders that only sort files by kind (`flair/`, `imagesTr/`, `anat/`) do not
count, so that one rule covers a folder per case, a folder per modality, one flat folder, Decathlon, nnU-Net and BIDS.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find import names, releases
from omtseg.data.find.grouping import visits
from omtseg.data.find.names import LABEL, MASK, OTHER, UNNAMED
from omtseg.data.find.patients import identified

_IMAGES = re.compile(
    r"(images?|imgs?|scans|volumes)(?:_?(tr|ts|va|val))?|anat|nifti|nii|images_structural(_unstripped)?", re.IGNORECASE
)
_LABELS = re.compile(r"labels_?(tr|ts|va|val)|images_segm", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)_(\d{4})", re.ASCII)
_USUAL_CHANNELS = 8  # more numbers than these count cases, unless that many channels are declared


@dataclass
class Group:
    """The files of one case. A role is a modality, a channel's number, LABEL, MASK or UNNAMED."""

    folders: tuple[str, ...]
    case: str
    files: dict[str, list[str]] = field(default_factory=dict)
    sorted_as_image: bool = False  # it lies in imagesTr/ or the like

    @property
    def labels(self) -> list[str]:
        return best_files(self.files.get(LABEL) or self.files.get(MASK, []), prefer_nifti=False)

    @property
    def named(self) -> list[str]:
        """The sequences that file or folder names give."""
        return [role for role in self.files if role not in (LABEL, MASK, UNNAMED) and not role.isdigit()]

    @property
    def numbered(self) -> bool:
        return any(role.isdigit() for role in self.files)

    @property
    def has_scans(self) -> bool:
        return bool(self.files.keys() - {LABEL, MASK})

    @property
    def first_file(self) -> str:
        return min(path for paths in self.files.values() for path in paths)

    def absorb(self, other: "Group") -> None:
        for role, paths in other.files.items():
            self.files.setdefault(role, []).extend(paths)
        other.files = {}


def visible_parts(root: str, path: str) -> list[str] | None:
    """The folders and name of `path` below `root`, or None for the litter of archivers and editors."""
    parts = path[len(root) :].strip("/").split("/")
    return None if any(part.startswith(".") or part.upper() == "__MACOSX" for part in parts) else parts


def sorts_files(folder: str, further: tuple[str, ...] = ()) -> bool:
    """Whether a folder of this name holds one kind of file, and so says nothing about the case."""
    return bool(_IMAGES.fullmatch(folder) or _LABELS.fullmatch(folder) or visits.folder_role(folder, further))


def best_files(paths: list[str], *, prefer_nifti: bool) -> list[str]:
    """Those of `paths` that no other is a better version of. A scan's copy in another format is no better."""
    if len(paths) < 2:
        return paths
    paths = releases.plain_acquisitions(paths)
    ranks = [(rank_of(path), prefer_nifti and not names.is_nifti(path)) for path in paths]
    best = min(ranks)
    return [path for path, rank in zip(paths, ranks, strict=True) if rank == best]


def rank_of(path: str) -> releases.Rank:
    return releases.rank_of(names.image_stem(path) or path)


def group_files(
    root: str, listing: Mapping[str, list[str]], further: tuple[str, ...] = (), channel_count: int = 0
) -> list[Group]:
    """`listing` gives each path's folders and name below `root`. `further` are the sequences beside the usual four."""
    groups: dict[tuple[tuple[str, ...], str], Group] = {}
    visit_ids = visits.visit_ids(listing, further)
    for path, parts in listing.items():
        if single := place(root, parts, path, further, visit_ids):
            key = (single.folders, names.folded(single.case))
            if key in groups:
                groups[key].sorted_as_image |= single.sorted_as_image
                groups[key].absorb(single)
            else:
                groups[key] = single
    by_folder = defaultdict(list)
    for group in groups.values():
        by_folder[group.folders].append(group)
    for neighbours in by_folder.values():
        _join_channels(neighbours, max(channel_count, _USUAL_CHANNELS))
        _join_series(root, [group for group in neighbours if group.files])
        _adopt_label([group for group in neighbours if group.files])
    _adopt_derivatives(list(groups.values()))
    _adopt_by_id([group for group in groups.values() if group.files], visit_ids)
    return [group for group in groups.values() if group.files]


def place(
    root: str, parts: list[str], path: str, further: tuple[str, ...] = (), visit_ids: Collection[str] = ()
) -> Group | None:
    """The group of one file, or None if it is neither a scan nor a label."""
    stem = names.image_stem(parts[-1])
    if stem is None:
        return None
    above = parts[:-1]
    if above and (outer := names.image_stem(above[-1])) is not None:  # unzipping can make a folder of each file
        stem, above = outer, above[:-1]
    parsed = visits.parse_stem(stem, further, visit_ids)
    case, role = parsed.case, parsed.role
    if names.is_slicer_label(parts[-1]):
        case, role = stem if role == OTHER else case, LABEL
    folders, folder_role, sorted_as_image = [], None, False
    for folder in above:
        if match := _IMAGES.fullmatch(folder) or _LABELS.fullmatch(folder):
            sorted_as_image = match.re is _IMAGES
            folder_role = None if sorted_as_image else LABEL
        elif kind := visits.folder_role(folder, further):
            folder_role = kind
        elif not (parsed.bids and re.match(r"(sub|ses)-", folder, re.IGNORECASE)):
            folders.append(str(folder))
    is_plain_mask = role == MASK and "gtv" not in stem.lower() and names.folded(case) not in visit_ids
    if is_plain_mask and any(names.role_of(word) in GLIOMA_SEQUENCES for word in re.split(r"[-_. ]", case)[-2:]):
        role = OTHER  # a brain mask named after its scan
    if role == OTHER and names.is_prob_id(stem) and (folder_role or sorted_as_image):
        case, role = stem, None  # PROB-002 is an id where the folder says what the file is
    role = role or folder_role or UNNAMED
    if OTHER in (role, folder_role) and not names.is_slicer_label(parts[-1]):
        return None
    group = Group(tuple(folders), case, {role: [path]}, sorted_as_image=sorted_as_image)
    if not case:
        _name_after_folder(root, group)
    return group


def has_channel_files(paths: Iterable[str]) -> bool:
    """Whether files are laid out as the Decathlon's or nnU-Net's, whose names give no sequence."""
    return any(re.search(r"/images_?t[rs]/[^/]+\Z|_0000\.[^/]+\Z", path, re.IGNORECASE) for path in paths)


def _name_after_folder(root: str, group: Group) -> None:
    outer = [folder for folder in root.removeprefix("s3://").split("/") if folder]
    chain = [*(folder for folder in outer if not _IMAGES.fullmatch(folder)), *group.folders] or ["case"]
    group.case = chain[-1]
    if len(chain) > 1 and names.is_visit(chain[-1]):
        group.case = f"{chain[-2]}_{chain[-1]}"


def _join_channels(neighbours: list[Group], most_channels: int) -> None:
    """Files `<id>_0000`, `<id>_0001`, … are one case's channels, unless the numbers count cases."""
    by_case = {names.folded(group.case): group for group in neighbours}
    runs = defaultdict(list)
    for group in neighbours:
        if UNNAMED in group.files and (match := _NUMBERED.fullmatch(group.case)):
            runs[names.folded(match[1])].append((match[1], int(match[2]), group))
    for key, run in runs.items():
        numbers = [number for _, number, _ in run]
        if any(len(group.files) > 1 for *_, group in run) or max(numbers) >= (most_channels if 0 in numbers else 4):
            continue
        target = by_case.get(key, run[0][2])
        for _, number, group in run:
            target.sorted_as_image |= group.sorted_as_image
            paths = group.files.pop(UNNAMED)
            target.files[str(number)] = paths
        target.case = run[0][0]


def _join_series(root: str, neighbours: list[Group]) -> None:
    """A folder with one file of each sequence, each named after its own series, is one case."""
    scans = [group for group in neighbours if group.named]
    roles = [role for group in scans for role in group.named]
    if len(scans) < 3 or not len(scans) == len(roles) == len(set(roles)):
        return
    if not are_other_cases([group.case for group in scans]):
        for group in scans[1:]:
            scans[0].absorb(group)
        _name_after_folder(root, scans[0])


def _adopt_label(neighbours: list[Group]) -> None:
    """The only label in a folder with one case is that case's, unless it bears another case's id."""
    scans = [group for group in neighbours if group.named or group.numbered]
    strays = [group for group in neighbours if LABEL in group.files and not group.has_scans]
    if len(scans) == len(strays) == 1 and not scans[0].labels:
        own, other = names.folded(scans[0].case), names.folded(strays[0].case)
        like_a_sibling = re.sub(r"\d+", "", own) == re.sub(r"\d+", "", other)
        if own == other or not (like_a_sibling or are_other_cases([other], own)):
            scans[0].absorb(strays[0])


def are_other_cases(ids: list[str], beside: str = "") -> bool:
    """Whether these differing ids cannot be one case's. Series' names may hold a TCGA id, but no BraTS id."""
    patients = set(filter(None, map(identified, ids)))
    if any(patient.source in ("BraTS id", "BIDS id") for patient in patients):
        return True
    return len(patients | set(filter(None, [identified(beside)]))) > 1


def _adopt_derivatives(groups: list[Group]) -> None:
    """BIDS keeps labels in derivatives/, apart from their scans."""
    scans = {(group.folders, names.folded(group.case)): group for group in groups if group.named}
    for group in groups:
        if "derivatives" in group.folders and group.files and not group.has_scans:
            dataset = group.folders[: group.folders.index("derivatives")]
            if owner := scans.get((dataset, names.folded(group.case))):
                owner.absorb(group)


def _adopt_by_id(groups: list[Group], visit_ids: Collection[str]) -> None:
    """A label belongs to the one unlabelled case of its id that lies in or below its folder.

    That joins labels/p7.nii.gz to p7/flair.nii.gz, and p7_final_seg to p7_brain_t1. A label in a folder of another
    name may be some program's prediction, and is not taken.
    """

    def id_of(group: Group) -> str:
        case = names.folded(group.case)
        return case if case in visit_ids else names.bare_id(case)

    by_id = defaultdict(list)
    for group in groups:
        if group.named or group.numbered:
            by_id[id_of(group)].append(group)
    adopted = []
    for stray in (group for group in groups if not group.has_scans):
        depth = len(stray.folders)
        owners = [group for group in by_id[id_of(stray)] if group.folders[:depth] == stray.folders]
        if len(owners) == 1 and all(rank_of(path) == releases.Rank.AUTOMATIC for path in owners[0].labels):
            adopted.append((owners[0], stray))
    for owner, stray in adopted:
        owner.absorb(stray)


def one_file(paths: list[str]) -> tuple[str, dict[str, str]] | None:
    """The one file that `paths` stand for, with its unpacked twin if that lies beside it. None if there are several."""
    packed, *others = sorted(paths, key=len, reverse=True)
    if not others:
        return packed, {}
    twins = len(others) == 1 and storage.name(packed).lower().endswith(".gz") and packed[:-3] == others[0]
    return (packed, {packed: others[0]}) if twins else None
