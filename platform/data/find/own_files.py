"""Tell the images that omtseg wrote from a user's, so that a prediction never passes for a scan or a reference.

The judgement is by file, because OUT may be any folder: the data set itself, or one that also holds real labels.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from omtseg import storage
from omtseg.data.find import names
from omtseg.data.find.grouping import layout
from omtseg.data.images import nifti
from omtseg.errors import InputError
from omtseg.storage.tables import read_csv

_MASK_SUFFIX = ".nii.gz"
_LEFT_BY_PREDICT = {"cases.csv", "status.json", "report.html"}
_CUBES = {"cube.nii.gz", "cube_labels.nii.gz"}
_READ_THREADS = 16


def find_predicted(root: str, paths: Iterable[str]) -> set[str]:
    """The masks among `paths` that `predict` wrote.

    Where it wrote them, its table or their headers tell. Copies are known by their headers alone, which are opened
    only in `root` and in folders called masks, and only if the first is ours. A lone mask under a label's name is
    among them only beside a real label. Otherwise it stays the case's label, and is refused when that is read.
    """
    paths, predicted = list(paths), set()
    for folder, file_names in _by_folder(paths).items():
        masks = sorted(name for name in file_names if name.endswith(_MASK_SUFFIX))
        if not masks:
            continue
        if not file_names & _LEFT_BY_PREDICT:
            if folder != root and names.role_of(storage.name(folder)) != names.MASK:
                continue
            first = next((name for name in masks if names.parse_stem(name.removesuffix(_MASK_SUFFIX)).role is None), "")
            if not first or not has_note(storage.join(folder, first)):
                continue
        listed = _listed(storage.join(folder, "cases.csv")) if "cases.csv" in file_names else set()
        predicted |= {storage.join(folder, name) for name in masks if name in listed}
        predicted |= with_notes(storage.join(folder, name) for name in masks if name not in listed)
    return predicted | _beside_real_labels(root, (path for path in paths if path not in predicted))


def _beside_real_labels(root: str, paths: Iterable[str]) -> set[str]:
    """The uncorrected predictions that compete with another label. A case's only label is never opened."""
    by_id, by_folder, scanned = defaultdict(set), defaultdict(set), defaultdict(set)
    for path in paths:
        parts = layout.visible_parts(root, path)
        if not (group := parts and layout.place(root, parts, path)):
            continue
        if group.has_scans:
            scanned[group.folders].add(group.case)
        else:
            by_id[names.bare_id(group.case)].add(path)
            by_folder[group.folders].add(path)
    in_case_folders = (labels for folders, labels in by_folder.items() if len(scanned[folders]) == 1)
    rivals = [labels for labels in (*by_id.values(), *in_case_folders) if len(labels) > 1]
    noted = with_notes({path for labels in rivals for path in labels if path.endswith(_MASK_SUFFIX)})
    ours = set(filter(_is_uncorrected, noted))
    return {path for labels in rivals if labels - ours for path in labels & ours}


def _is_uncorrected(path: str) -> bool:
    try:
        file = nifti.read(path)
    except storage.OutageError:
        raise
    except InputError:
        return False
    return file.note()[1] == file.digest()


def find_by_products(paths: Iterable[str]) -> set[str]:
    """The cubes and the probabilities among `paths`, which are neither scans nor masks."""
    found = set()
    for folder, file_names in _by_folder(paths).items():
        if "cube.nii.gz" in file_names:
            found |= {storage.join(folder, name) for name in file_names & _CUBES}
        if storage.name(folder) == "probabilities":
            found |= {storage.join(folder, name) for name in file_names}
    return found


def with_notes(paths: Iterable[str]) -> set[str]:
    paths = list(paths)
    with ThreadPoolExecutor(_READ_THREADS) as threads:
        return {path for path, noted in zip(paths, threads.map(has_note, paths), strict=True) if noted}


def has_note(path: str) -> bool:
    """Whether the file's header has the note of a predicted mask. No voxels are read."""
    try:
        header = nifti.read_header_bytes(path)
    except storage.OutageError:
        raise
    except (FileNotFoundError, InputError, zlib.error):
        return False  # reading the case will say what is wrong with the file
    # Programs that drop the note keep the header's description, which starts at byte 148 (240 in NIfTI-2).
    return b'{"omtseg": {' in header or any(header.startswith(b"omtseg labels=", at) for at in (148, 240))


def _listed(table: str) -> set[str]:
    """The masks for which `predict`'s table names a model. A user's table of that name lists none."""
    try:
        rows = read_csv(table)
    except storage.OutageError:
        raise
    except (FileNotFoundError, InputError):
        return set()
    return {
        row["case"] + _MASK_SUFFIX for row in rows if {"case", "status", "review"} <= row.keys() and row.get("model")
    }


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    by_folder = defaultdict(set)
    for path in paths:
        by_folder[storage.parent(path)].add(storage.name(path))
    return by_folder
