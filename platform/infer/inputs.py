"""One case to segment: a folder, or a file or a nibabel image for each sequence."""

import os
from collections.abc import Mapping, Sequence

from nibabel.spatialimages import SpatialImage

from omtseg import storage
from omtseg.config.sequences import sequence_named
from omtseg.data.find import names
from omtseg.data.find.files import CaseFiles
from omtseg.data.find.incomplete import is_something_else
from omtseg.data.find.options import ReadOptions
from omtseg.data.images.in_memory import from_nibabel
from omtseg.errors import InputError

NamedScans = Mapping[str, str | os.PathLike[str] | SpatialImage]


def find_one_case(
    path: str, modalities: Sequence[str] | None, reading: ReadOptions, *, partial: bool = False
) -> CaseFiles:
    found = reading.find(path, modalities, partial=partial)
    if found.problems:
        raise InputError(" ".join(problem.message for problem in found.problems))
    if len(found.cases) != 1:
        raise InputError(f"{path} holds {len(found.cases)} cases. Give one case's folder.")
    return found.cases[0]


def named_case(scans: NamedScans, sequences: Sequence[str], *, trust: bool = False, partial: bool = False) -> CaseFiles:
    """The case whose `sequences` are among `scans`, under any of their spellings. Other scans are not opened.

    With `partial`, one of `sequences` is enough, unless an unknown name may be meant for another.
    """
    given = {sequence_named(str(name)): scan for name, scan in scans.items()}
    if len(given) < len(scans):
        raise InputError(f"Two of {', '.join(map(str, scans))} name the same sequence. Give each once.")
    missing = [sequence for sequence in sequences if sequence not in given]
    unknown = [name for name in given if not (name in sequences or names.role_of(name) or is_something_else(name))]
    if missing and partial and unknown:
        raise InputError(f"'{unknown[0]}' names none of the model's sequences, {', '.join(sequences)}. Correct it.")
    if missing and (not partial or len(missing) == len(sequences)):
        needed = f"one of {', '.join(sequences)}" if partial else ", ".join(sequences)
        raise InputError(f"The model needs {needed}, and was given no {' or '.join(missing)} scan. Add it.")
    paths, opened = {}, {}
    for sequence in filter(given.__contains__, sequences):
        scan = given[sequence]
        if isinstance(scan, SpatialImage):
            paths[sequence] = f"the {sequence} image"
            opened[paths[sequence]] = from_nibabel(scan, paths[sequence])
        elif isinstance(scan, str | os.PathLike):
            paths[sequence] = storage.absolute(os.fspath(scan))
        else:
            raise InputError(
                f"The {sequence} scan is a {type(scan).__name__}, which has no voxel size or orientation. "
                "Give a file's path or a nibabel image."
            )
    first_file = next((path for path in paths.values() if path not in opened), None)
    return CaseFiles(_case_name(first_file) if first_file else "case", paths, trust=trust, opened=opened)


def _case_name(path: str) -> str:
    """The id in a file's name, or else the name of its folder, after the patient's if it only names a visit."""
    stem, folder = names.image_stem(storage.name(path)) or storage.name(path), storage.parent(path)
    folders = [storage.parent(folder), folder] if names.is_visit(storage.name(folder)) else [folder]
    return names.safe_name(names.parse_stem(stem).case or "_".join(map(storage.name, folders)))
