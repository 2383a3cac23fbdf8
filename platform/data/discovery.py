"""Find the cases or the masks of a data set, reading no voxels."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from omtseg.data import description, layout, names, storage
from omtseg.data.description import Description
from omtseg.data.files import MODALITIES, CaseFiles, Found, Problem
from omtseg.data.labels import check_scheme
from omtseg.data.layout import UNNAMED, Group
from omtseg.data.manifest import is_manifest, manifest_cases, manifest_labels
from omtseg.errors import InputError

__all__ = ["MODALITIES", "CaseFiles", "Found", "MaskFile", "Problem", "find_cases", "find_masks"]

_OR_MANIFEST = "or list the files in a CSV manifest"


@dataclass(frozen=True)
class MaskFile:
    path: str
    scheme: str | None


def find_cases(
    data: str,
    *,
    labels: str | None = None,
    channels: str | Sequence[str] | None = None,
    modalities: Sequence[str] = MODALITIES,
    trust: bool = False,
) -> Found:
    """The cases in a folder, a CSV manifest or one 4D file, sorted by name.

    A case that lacks one of `modalities`, or is ambiguous, becomes a Problem. Only a `data` that holds nothing at all
    raises InputError. `labels` and `channels` override what names and dataset.json say. With `trust`, `read_case`
    skips the checks that judge by anatomy.
    """
    scheme = check_scheme(labels) if labels else None
    order = names.parse_channels(channels) if channels else None
    data = storage.absolute(str(data))
    if is_manifest(data):
        return manifest_cases(data, scheme, order, modalities, trust)
    folder = _Folder(data)
    found = Found([], [])
    for name, group in folder.cases():
        try:
            found.cases.append(folder.case_files(name, group, scheme, order, modalities, trust))
        except InputError as error:
            found.problems.append(Problem(name, str(error)))
    if not found.cases and not found.problems:
        raise InputError(
            f"{data} holds no scans (.nii or .nii.gz). Unpack archives and convert DICOM (dcm2niix) first."
        )
    return found


def find_masks(folder: str, labels: str | None = None) -> dict[str, MaskFile]:
    """Each case's mask, in a folder of masks or among a data set's scans, under the names that `find_cases` gives."""
    scheme = check_scheme(labels) if labels else None
    folder = storage.absolute(str(folder))
    if is_manifest(folder):
        return {name: MaskFile(path, scheme or implied) for name, (path, implied) in manifest_labels(folder).items()}
    listing = _Folder(folder)
    if any(len(group.named) > 1 or (group.has_scans and group.labels) for group in listing.groups):
        candidates = [(name, group, group.labels) for name, group in listing.cases() if group.labels]
    else:
        candidates = listing.lone_masks()
    masks = {}
    for name, group, paths in candidates:
        chosen = layout.one_file(paths)
        if chosen is None:
            raise InputError(f"{name}: {_several('mask', paths)}")
        masks[name] = MaskFile(chosen[0], scheme or listing.scheme(group, chosen[0]))
    return masks


class _Folder:
    """One listing of a data set."""

    def __init__(self, data: str) -> None:
        self.root, paths = data, list(storage.list_files(data))
        if not paths:
            if not storage.exists(data):
                raise InputError(f"{data} does not exist. Check the path.")
            self.root, paths = storage.parent(data), [data]
        self.groups = layout.group_files(self.root, paths)
        self._descriptions = {
            storage.parent(path): path for path in paths if storage.name(path).lower() == description.FILE_NAME
        }
        # Our own masks bear their cases' exact names, whatever words those hold.
        self._prediction_folders = {storage.parent(path) for path in paths if storage.name(path) == "cases.csv"}
        # DATA may be imagesTs/, or one file in it, with the description one level up.
        if storage.name(self.root).lower().startswith(("images", "labels")):
            beside = storage.join(storage.parent(self.root), description.FILE_NAME)
            if storage.exists(beside):
                self._descriptions.setdefault(self.root, beside)
        self._read = functools.cache(description.read_description)

    def cases(self) -> list[tuple[str, Group]]:
        """The groups that are meant as cases, with their names. Files derived from a case are left out."""
        evident = [group for group in self.groups if _is_evident(group)]
        known = {names.folded(text) for name, group in _named(evident) for text in (name, group.case)}
        sequenced = [group for group in evident if group.named]
        stems = {names.folded(group.case) for group in sequenced}
        cases_in = Counter(group.folders for group in sequenced)

        def derived(group: Group) -> bool:
            case = names.folded(group.case)
            prefixes = {case[:end] for end, letter in enumerate(case) if letter in "-_. "}
            return case in known or bool(prefixes & stems) or (group.has_scans and cases_in[group.folders] == 1)

        return _named(evident + [group for group in self.groups if not _is_evident(group) and not derived(group)])

    def lone_masks(self) -> list[tuple[str, Group, list[str]]]:
        """With no scans around, each file is a mask, named after its case."""
        masks: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        for group in self.groups:
            for path in (path for paths in group.files.values() for path in paths):
                by_case = path in group.labels and storage.parent(path) not in self._prediction_folders
                masks[group.folders, group.case if by_case else names.nifti_stem(storage.name(path)) or ""].append(path)
        groups = [Group(folders, case, {names.LABEL: paths}) for (folders, case), paths in masks.items()]
        return [(name, group, group.labels) for name, group in _named(groups)]

    def scheme(self, group: Group, label: str) -> str | None:
        described = self._description(label)
        if described.lists_labels:
            return described.scheme
        # Conversion for nnU-Net keeps the ids and changes the labels, so there an id implies nothing.
        if group.has_scans and not group.named:
            return None
        return names.implied_scheme(group.case, label) or names.implied_scheme(
            storage.name(storage.parent(label)), label
        )

    def case_files(
        self,
        name: str,
        group: Group,
        scheme: str | None,
        order: tuple[str, ...] | None,
        modalities: Sequence[str],
        trust: bool,
    ) -> CaseFiles:
        candidates, channels = self._sequences(group, order)
        if missing := [modality for modality in modalities if modality not in candidates]:
            raise InputError(
                f"There is no {' or '.join(missing)} scan beside {group.first_file}. "
                f"Add it, named like the others, {_OR_MANIFEST}."
            )
        scans, twins = {}, {}
        for modality in modalities:
            chosen = layout.one_file(candidates[modality])
            if chosen is None:
                raise InputError(_several(f"{modality} scan", candidates[modality]))
            scans[modality] = chosen[0]
            twins.update(chosen[1])
        label = label_problem = None
        if group.labels:
            chosen = layout.one_file(group.labels)
            label = chosen[0] if chosen else group.labels[0]
            label_problem = None if chosen else _several("label", group.labels)
            twins.update(chosen[1] if chosen else {})
            try:
                scheme = scheme or self.scheme(group, label)
            except InputError as error:
                label_problem = str(error)
        by_folder = (group.patient, "folder") if group.patient else (name, "case name")
        patient, source = names.patient_of(group.case) or by_folder
        return CaseFiles(name, scans, label, scheme, patient, source, None, channels, twins, label_problem, trust)

    def _sequences(
        self, group: Group, order: tuple[str, ...] | None
    ) -> tuple[dict[str, list[str]], tuple[str, ...] | None]:
        """The files for each modality, and the channels if they are all one 4D file."""
        if group.named:
            return group.files, None
        if not group.has_scans:
            raise InputError(f"{group.first_file} is a label file with no scans. Add them, {_OR_MANIFEST}.")
        scan = group.files[min(group.files.keys() - {names.LABEL, names.MASK})][0]
        order = order or self._description(scan).channels
        if not order:
            cause = "is a numbered channel" if group.numbered else "has no sequence in its name"
            remedy = "Give it" if group.numbered else "Name the file like case_flair.nii.gz, or if it is 4D give that"
            also = ", and the label scheme with --labels SCHEME" if group.labels else ""
            raise InputError(
                f"{scan} {cause}, and no dataset.json gives the channel order. "
                f"{remedy}, as in --channels flair,t1,t1ce,t2{also}."
            )
        if not group.numbered:
            return dict.fromkeys(order, group.files[UNNAMED]), order
        if any(role.isdigit() and int(role) >= len(order) for role in group.files):
            raise InputError(f"{scan} has more channels beside it than {','.join(order)}. List them all in --channels.")
        return {role: group.files[str(at)] for at, role in enumerate(order) if str(at) in group.files}, None

    def _description(self, path: str) -> Description:
        """The nearest dataset.json above `path`."""
        while path != self.root and path != storage.parent(path):
            path = storage.parent(path)
            if path in self._descriptions:
                return self._read(self._descriptions[path])
        return Description()


def _is_evident(group: Group) -> bool:
    """Whether these files are certainly a case's scans, and not perhaps a prediction or a stray label."""
    return group.has_scans and bool(group.named or group.numbered or group.sorted_as_image or group.labels)


def _named(groups: list[Group]) -> list[tuple[str, Group]]:
    unique = names.unique_names([(group.folders, group.case) for group in groups])
    return sorted(zip(unique, groups, strict=True), key=lambda pair: pair[0])


def _several(kind: str, paths: list[str]) -> str:
    return f"Several files could be the {kind}: {', '.join(paths)}. Keep one, {_OR_MANIFEST}."
