"""Find the references or the predictions in a folder, under the names that `find_cases` gives their cases."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from omtseg import storage
from omtseg.config.sequences import GAP
from omtseg.config.task import Task
from omtseg.data.find import names, own_files
from omtseg.data.find.descriptions.task_file import task_named
from omtseg.data.find.discovery import Folder, several_files, with_names
from omtseg.data.find.grouping import layout
from omtseg.data.find.grouping.layout import Group
from omtseg.data.find.manifest import is_manifest, manifest_labels
from omtseg.data.find.names import UNNAMED
from omtseg.data.find.request import Request
from omtseg.errors import InputError


@dataclass(frozen=True)
class MaskFile:
    path: str
    scheme: Task | None


def find_masks(folder: str, labels: str | Task | None = None) -> dict[str, MaskFile]:
    """Each case's reference, in a folder of masks or among a data set's scans, under the names that `find_cases` gives.

    Masks that omtseg predicted count only where `folder` is theirs: it has no scans, and no other labels of theirs.
    """
    scheme = task_named(labels) if labels else None
    folder = storage.absolute(str(folder))
    if is_manifest(folder):
        request = Request(scheme, modalities=names.COMMON_SEQUENCES)
        return {name: MaskFile(*label) for name, label in manifest_labels(folder, request).items()}
    listing = _MaskFolder(folder, Request(scheme))
    if sequences := listing.sequences_in_label_names():
        listing = _MaskFolder(folder, Request(scheme, modalities=sequences))
    masks = listing.masks(scheme)
    if not listing.has_scans():
        predicted = listing.named_exactly(listing.predicted_here() if masks else listing.predicted, scheme)
        if not predicted.keys() & masks.keys():
            masks = dict(sorted((masks | predicted).items()))
    return masks


def find_predictions(
    folder: str, references: Mapping[str, MaskFile], labels: str | Task | None = None
) -> dict[str, MaskFile]:
    """Each case's prediction. A file called `<case>.nii.gz`, for a case in `references`, is that case's.

    So no word in a case's name is taken for a sequence or a label. Files of other names are read as by `find_masks`,
    unless they are the labels of a data set into which predictions were written.
    """
    folder = storage.absolute(str(folder))
    if is_manifest(folder):
        return find_masks(folder, labels)
    scheme = task_named(labels) if labels else None
    listing = _MaskFolder(folder, Request(scheme))
    ours = listing.predicted_here()
    exact = listing.files_named(set(references))
    if not ours and not exact:
        return find_masks(folder, labels)
    if ours:
        exact = {path for path in exact if storage.parent(path) == listing.root and path.endswith(".nii.gz")}
        exact -= {reference.path for reference in references.values()}
    else:
        ours = own_files.with_notes(listing.listing.keys() - exact)
    listing.leave_out(ours | exact)
    masks = listing.named_exactly(ours | exact, scheme)
    if not ours and not listing.has_scans():
        masks = listing.masks(scheme) | masks
    return dict(sorted(masks.items()))


class _MaskFolder(Folder):
    """A listing that is searched for masks."""

    def predicted_here(self) -> set[str]:
        return {path for path in self.predicted if storage.parent(path) == self.root}

    def has_scans(self) -> bool:
        """Whether this is a data set, and not a folder of masks, some of which may have a sequence in their names."""
        if self.predicted and any(group.named or group.numbered or group.sorted_as_image for group in self.groups):
            return True
        return any(len(group.named) > 1 or (group.has_scans and group.labels) for group in self.groups)

    def sequences_in_label_names(self) -> tuple[str, ...]:
        """The undeclared sequences that the labels are named after, if each is like p7_adc_seg beside p7_adc."""
        labelled = [group for group in self.groups if group.labels]
        words = {re.split(GAP, group.case.lower())[-1] for group in labelled}
        beside_scans = all(UNNAMED in group.files for group in labelled)
        is_undeclared = not self.request.sequences and not self.descriptions
        return tuple(sorted(words)) if is_undeclared and beside_scans and words <= set(names.COMMON_SEQUENCES) else ()

    def files_named(self, cases: set[str]) -> set[str]:
        """The least deep image called after each of `cases`, outside folders such as imagesTr/ that give it a role."""
        by_case = defaultdict(list)
        for path, (*folders, name) in self.listing.items():
            if (stem := names.image_stem(name)) in cases and not any(map(layout.sorts_files, folders)):
                by_case[stem].append((len(folders), path))
        return {path for found in by_case.values() for depth, path in found if depth == min(found)[0]}

    def named_exactly(self, paths: set[str], scheme: Task | None) -> dict[str, MaskFile]:
        """Masks whose names are their cases' names, whatever words those hold."""
        by_case = defaultdict(list)
        for path in sorted(paths):
            *folders, name = layout.visible_parts(self.root, path) or [storage.name(path)]
            by_case[tuple(folders), names.image_stem(name) or name].append(path)
        return self._mask_files(_label_groups(by_case), scheme)

    def masks(self, scheme: Task | None) -> dict[str, MaskFile]:
        """The labels, apart from those that omtseg predicted."""
        if self.has_scans():
            return self._mask_files(self.cases(), scheme)
        if self._has_unknown_sequences():
            return self._mask_files(with_names([group for group in self.groups if group.labels]), scheme)
        return self._mask_files(self._lone_masks(), scheme)

    def _has_unknown_sequences(self) -> bool:
        """Whether every label has an image such as p7_adc or p7/adc with it, which is then a scan and no mask."""
        owners = set()
        for group in self.groups:
            if UNNAMED in group.files:
                case = names.folded(group.case)
                owners |= {case, *map(names.folded, group.folders[-1:] or [storage.name(self.root)])}
                owners |= {case[: gap.start()] for gap in re.finditer(r"[-_. ](?=[^\W\d])", case)}
        labelled = [names.folded(group.case) for group in self.groups if group.labels]
        return bool(labelled) and owners.issuperset(labelled)

    def _mask_files(self, cases: list[tuple[str, Group]], scheme: Task | None) -> dict[str, MaskFile]:
        masks = {}
        for name, group in cases:
            if group.labels:
                chosen = layout.one_file(group.labels)
                if chosen is None:
                    raise InputError(f"{name}: {several_files('mask', group.labels)}")
                masks[name] = MaskFile(chosen[0], scheme or self.scheme(group, chosen[0]))
        return masks

    def _lone_masks(self) -> list[tuple[str, Group]]:
        """With no scans around, each file is a mask, named after its case."""
        masks: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        for group in self.groups:
            labels = [*group.files.get(names.LABEL, []), *group.files.get(names.MASK, [])]
            for path in (path for paths in group.files.values() for path in paths):
                if path in group.labels:
                    masks[group.folders, group.case].append(path)
                elif path not in labels:
                    masks[group.folders, names.image_stem(storage.name(path)) or ""].append(path)
        for path, (*folders, name) in self.listing.items():
            if (stem := names.image_stem(name)) and names.is_prob_id(stem):
                masks.setdefault((tuple(folder for folder in folders if not layout.sorts_files(folder)), stem), [path])
        return _label_groups(masks)


def _label_groups(labels: dict[tuple[tuple[str, ...], str], list[str]]) -> list[tuple[str, Group]]:
    return with_names([Group(folders, case, {names.LABEL: paths}) for (folders, case), paths in labels.items()])
