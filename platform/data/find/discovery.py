"""Find the cases of a data set, reading no voxels."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from omtseg import storage
from omtseg.config.sequences import GLIOMA_SEQUENCES, sequence_named
from omtseg.config.task import Task
from omtseg.data.find import names, own_files, releases
from omtseg.data.find.brain_masks import find_brain_masks
from omtseg.data.find.descriptions import dataset_json
from omtseg.data.find.descriptions.dataset_json import DatasetJson
from omtseg.data.find.descriptions.task_file import task_named
from omtseg.data.find.dicom.cases import dicom_cases
from omtseg.data.find.dicom.studies import has_dicom, sort_dicom
from omtseg.data.find.files import CaseFiles, Found, Problem
from omtseg.data.find.grouping import layout, visits
from omtseg.data.find.grouping.layout import Group
from omtseg.data.find.grouping.unused_labels import find_unused_labels
from omtseg.data.find.incomplete import find_doubts
from omtseg.data.find.manifest import is_manifest, manifest_cases
from omtseg.data.find.names import UNNAMED
from omtseg.data.find.patients import Patient, infer_patients
from omtseg.data.find.request import CaseContents, ChosenSequences, Request, choose_sequences
from omtseg.errors import InputError

__all__ = ["CaseFiles", "Found", "Problem", "find_cases"]

_OR_MANIFEST = "or list the files in a CSV manifest"
_OR_ASK = (
    " A sequence of another name is read once it is named in --set data.modalities=[...] (--modalities for check), "
    "or in a file for --labels."
)


def find_cases(
    data: str,
    *,
    labels: str | Task | None = None,
    channels: str | Sequence[str] | None = None,
    modalities: Sequence[str] | None = GLIOMA_SEQUENCES,
    trust: bool = False,
    partial: bool = False,
) -> Found:
    """The cases in a folder, a CSV manifest, a zip of DICOM or one 4D file, sorted by name.

    A case that lacks one of `modalities`, or is ambiguous, becomes a Problem. Only a `data` that holds nothing at all
    raises InputError. `labels` and `channels` override what names and dataset.json say. With `trust`, `read_case`
    skips the checks that judge by anatomy. With `modalities=None`, the sequences are those of the label file, of
    `channels` or of dataset.json, or else the usual ones for the label scheme. `Found.sequences` gives those used.
    With `partial`, one of them is enough for a case, unless a file beside it may be another.
    """
    request = Request(
        task=task_named(labels) if labels else None,
        channels=names.parse_channels(channels) if channels else None,
        modalities=tuple(dict.fromkeys(map(sequence_named, modalities or ()))),
        trust=trust,
        partial=partial,
    )
    declared = (*request.modalities, *(request.task.sequences if request.task else ()))
    names.refuse_misspelt(request.channels or (), declared)
    data = storage.absolute(str(data))
    if is_manifest(data):
        return manifest_cases(data, request)
    folder = Folder(data, request)
    found = _image_cases(folder, request)
    if not found.cases:
        dicom = sort_dicom(folder.root, folder.listing)
        if dicom.studies or (dicom.problems and not found.problems):
            found = dicom_cases(dicom, request)
            if count := sum(len(paths) for group in folder.groups for paths in group.files.values()):
                found.left_out.append(
                    f"{count} image file(s) beside the DICOM are not used. List labels in a manifest."
                )
            return found
    if not found.cases and not found.problems:
        if folder.predicted:
            raise InputError(f"{data} holds only masks that omtseg predicted. Give the folder of the scans.")
        raise InputError(
            f"{data} holds no scans (NIfTI, NRRD, MetaImage or DICOM). Unpack archives first, apart from zips of DICOM."
        )
    if has_dicom(folder.listing):
        found.left_out.append("The DICOM files are not used, as there are other scans. To use them, give their folder.")
    return found


def _image_cases(folder: "Folder", request: Request) -> Found:
    cases = folder.cases()
    groups = [group for _, group in cases]
    patients = infer_patients([(group.folders, group.case) for _, group in cases], [name for name, _ in cases])
    unused = find_unused_labels(folder.listing, groups, folder.further)
    sequences = choose_sequences(request, [folder.contents(group) for _, group in cases])
    found = Found([], [], list(sequences.notes), sequences.names)
    doubts = find_doubts(folder.listing, groups, sequences.names if request.partial else (), folder.further)
    brains = find_brain_masks(folder.listing, groups, folder.further)
    for (name, group), patient, doubtful, doubt, brain in zip(
        cases, patients, unused.by_case, doubts, brains, strict=True
    ):
        try:
            if doubt:
                raise InputError(doubt)
            files = folder.case_files(name, group, patient, sequences)
        except InputError as error:
            found.problems.append(Problem(name, str(error)))
            continue
        if doubtful and files.label is None:
            files = replace(files, label=doubtful[0], label_problem=_doubtful_label(name, doubtful))
        elif doubtful:
            found.notes.append(f"{name}: the label is {files.label}. Not used: {', '.join(doubtful)}.")
        found.cases.append(replace(files, trust=request.trust, brain=brain))
    used = [files.label for files in found.cases if files.label and not files.label_problem]
    for paths, remark in (
        (unused.ownerless, "look like labels, but their names match no case, so they are not used"),
        (sorted(folder.predicted), "are masks that omtseg predicted, so they are not used as labels"),
        (
            [path for path in used if layout.rank_of(path) == releases.Rank.AUTOMATIC],
            "are automatic segmentations, used as labels because their cases have no corrected one",
        ),
    ):
        if paths:
            found.notes.append(f"{len(paths)} file(s) {remark}: {', '.join(paths[:3])}{', …' * (len(paths) > 3)}.")
    return found


class Folder:
    """One listing of a data set."""

    def __init__(self, data: str, request: Request) -> None:
        self.request = request
        self.root, paths = data, list(storage.list_files(data))
        if not paths:
            if not storage.exists(data):
                raise InputError(f"{data} does not exist. Check the path.")
            self.root, paths = storage.parent(data), [data]
        visible = {path: parts for path in paths if (parts := layout.visible_parts(self.root, path))}
        self.predicted = own_files.find_predicted(self.root, visible)
        self.listing = visits.mark_visit_folders(releases.plain_layout(visible))  # each path's folders and name
        self.descriptions = {
            storage.parent(path): path for path in paths if storage.name(path).lower() == dataset_json.FILE_NAME
        }
        # DATA may be imagesTs/, or one file in it, with the description one level up.
        if storage.name(self.root).lower().startswith(("images", "labels")):
            beside = storage.join(storage.parent(self.root), dataset_json.FILE_NAME)
            if storage.exists(beside):
                self.descriptions.setdefault(self.root, beside)
        self._read = functools.cache(dataset_json.read_dataset_json)
        self.further, self._channel_count = self._declared_sequences()
        self.leave_out(self.predicted | own_files.find_by_products(visible))

    def _declared_sequences(self) -> tuple[tuple[str, ...], int]:
        """The further sequences to look for in names, and the most channels that a case is declared to have."""
        orders = [self.request.channels or ()]
        has_channels = bool(self.request.channels or self.descriptions) and layout.has_channel_files(self.listing)
        if not self.request.channels and (has_channels or not self.request.sequences):
            for path in self.descriptions.values():
                with suppress(InputError):  # it is reported for the cases that need it
                    orders.append(self._read(path).channels or ())
        # Among numbered channels, the ct of ct_001_0000 is a part of the case's id.
        further = () if has_channels else names.further_sequences(self.request.mentioned.union(*orders))
        return further, max(map(len, orders))

    def leave_out(self, paths: set[str]) -> None:
        self.listing = {path: parts for path, parts in self.listing.items() if path not in paths}
        self.groups = layout.group_files(self.root, self.listing, self.further, self._channel_count)

    def cases(self) -> list[tuple[str, Group]]:
        """The groups that are meant as cases, with their names. Files derived from a case are left out."""
        stems = {names.folded(group.case) for group in self.groups if group.named}
        stems |= {names.bare_id(stem) for stem in stems}

        def extends_a_case(group: Group) -> bool:
            case = names.folded(group.case)
            return any(case[:end] in stems for end, letter in enumerate(case) if letter in "-_. ")

        def is_evident(group: Group) -> bool:
            """Whether these files are certainly a case's scans, and not a further sequence or a stray label."""
            is_image = group.sorted_as_image and not extends_a_case(group)
            return group.has_scans and bool(group.named or group.numbered or group.labels or is_image)

        evident = [group for group in self.groups if is_evident(group)]
        known = stems | {names.folded(text) for name, group in with_names(evident) for text in (name, group.case)}
        cases_in = Counter(group.folders for group in evident if group.named)

        def derived(group: Group) -> bool:
            beside_a_case = group.has_scans and cases_in[group.folders] == 1
            return names.folded(group.case) in known or extends_a_case(group) or beside_a_case

        return with_names(evident + [group for group in self.groups if not is_evident(group) and not derived(group)])

    def scheme(self, group: Group, label: str) -> Task | None:
        described = self._description(label)
        if described.labels_problem:
            raise InputError(described.labels_problem)
        if described.lists_labels:
            return described.scheme
        # Conversion for nnU-Net keeps the ids and changes the labels, so there an id implies nothing.
        if group.has_scans and not group.named:
            return None
        return releases.implied_scheme(group.case, label) or releases.implied_scheme(
            storage.name(storage.parent(label)), label
        )

    def contents(self, group: Group) -> CaseContents:
        """What a case adds to the choice of sequences. Its faults are left for `case_files` to report."""
        sequences: tuple[str, ...] = ()
        channels, scheme = self.request.channels, self.request.task
        with suppress(InputError):
            sequences = tuple(self._sequences(group)[0])
            if not self.request.sequences:
                described = self._description(group.first_file).channels or ()
                if not channels and set(described) & set(sequences):  # one that only says MRI does not name these files
                    channels = described
                scheme = scheme or self.scheme(group, min(group.labels, default=group.first_file))
        return CaseContents(sequences, channels, scheme)

    def case_files(self, name: str, group: Group, patient: Patient, sequences: ChosenSequences) -> CaseFiles:
        scheme = self.request.task
        candidates, channels = self._sequences(group)
        if missing := sequences.lacking(candidates, partial=self.request.partial):
            remedy = f"Add it, named like the others, {_OR_MANIFEST}."
            if not group.named:
                remedy = f"Its channels are {', '.join(candidates)}. Add it, or correct their names with --channels."
            remedy += sequences.remedy(missing)
            raise InputError(f"There is no {' or '.join(missing)} scan beside {group.first_file}. {remedy}")
        scans, twins = {}, {}
        for modality in filter(candidates.__contains__, sequences.names):
            best = layout.best_files(candidates[modality], prefer_nifti=True)
            chosen = layout.one_file(best)
            if chosen is None:
                raise InputError(several_files(f"{modality} scan", best))
            scans[modality] = chosen[0]
            twins.update(chosen[1])
        label = label_problem = None
        if group.labels:
            chosen = layout.one_file(group.labels)
            label = chosen[0] if chosen else group.labels[0]
            label_problem = None if chosen else several_files("label", group.labels)
            twins.update(chosen[1] if chosen else {})
            try:
                scheme = scheme or self.scheme(group, label)
            except InputError as error:
                label_problem = str(error)
        return CaseFiles(
            name,
            scans,
            label=label,
            scheme=scheme,
            patient=patient.name,
            patient_source=patient.source,
            channels=channels,
            twins=twins,
            label_problem=label_problem,
        )

    def _sequences(self, group: Group) -> tuple[dict[str, list[str]], tuple[str, ...] | None]:
        """The files for each modality, and the channels if they are all one 4D file."""
        if group.named:
            return {role: group.files[role] for role in group.named}, None
        if not group.has_scans:
            raise InputError(f"{group.first_file} is a label file with no scans. Add them, {_OR_MANIFEST}.{_OR_ASK}")
        scan = group.files[min(group.files.keys() - {names.LABEL, names.MASK})][0]
        order = self.request.channels or self._description(scan).channels
        if not order:
            cause = "is a numbered channel" if group.numbered else "has no sequence in its name"
            remedy = "Give it" if group.numbered else "Name the file like case_flair.nii.gz, or if it is 4D give that"
            also = ", and the label scheme with --labels SCHEME" if group.labels else ""
            raise InputError(
                f"{scan} {cause}, and no dataset.json gives the channel order. "
                f"{remedy}, as in --channels flair,t1,t1ce,t2{also}.{'' if group.numbered else _OR_ASK}"
            )
        if not group.numbered:
            return dict.fromkeys(order, group.files[UNNAMED]), order
        if any(role.isdigit() and int(role) >= len(order) for role in group.files):
            raise InputError(f"{scan} has more channels beside it than {','.join(order)}. List them all in --channels.")
        return {role: group.files[str(at)] for at, role in enumerate(order) if str(at) in group.files}, None

    def _description(self, path: str) -> DatasetJson:
        """The nearest dataset.json above `path`."""
        while path != self.root and path != storage.parent(path):
            path = storage.parent(path)
            if path in self.descriptions:
                return self._read(self.descriptions[path])
        return DatasetJson()


def _doubtful_label(name: str, paths: list[str]) -> str:
    return (
        f"{', '.join(paths)} may be the label, but its name, folder or format does not make that certain. If it is, "
        f"save it beside the scans as {name}_seg.nii.gz, {_OR_MANIFEST}. If it is not, move it out of the data set."
    )


def with_names(groups: list[Group]) -> list[tuple[str, Group]]:
    unique = names.unique_names([(group.folders, group.case) for group in groups])
    return sorted(zip(unique, groups, strict=True), key=lambda pair: pair[0])


def several_files(kind: str, paths: list[str]) -> str:
    return f"Several files could be the {kind}: {', '.join(paths)}. Keep one, {_OR_MANIFEST}."
