"""One case to segment: a folder, or a file or a nibabel image for each sequence."""

import os
from collections.abc import Mapping, Sequence

from nibabel.spatialimages import SpatialImage

from omtseg import storage
from omtseg.config.sequences import sequence_named
from omtseg.data.find import names
from omtseg.data.find.brain_masks import names_brain_mask
from omtseg.data.find.dicom import identity
from omtseg.data.find.dicom.cases import as_scans
from omtseg.data.find.dicom.given import GivenDicom
from omtseg.data.find.files import CaseFiles, Visit
from omtseg.data.find.incomplete import is_something_else
from omtseg.data.find.options import ReadOptions
from omtseg.data.images.in_memory import from_nibabel
from omtseg.errors import InputError

_BRAIN = "brain mask"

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

    A path may be a folder of one DICOM series, or any file of one. The key `brain` gives a brain mask.
    With `partial`, one of `sequences` is enough, unless an unknown name may be meant for another.
    """
    given = {_BRAIN if names_brain_mask(str(name)) else sequence_named(str(name)): scan for name, scan in scans.items()}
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
    for sequence in filter(given.__contains__, (*sequences, _BRAIN)):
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
    brain = paths.pop(_BRAIN, None)
    files = {sequence: path for sequence, path in paths.items() if path not in opened}
    if dicom := GivenDicom().series(files):
        header = next(iter(dicom.values())).header
        (patient,) = identity.name_patients([header])
        name, visit = identity.case_name(patient, header), Visit(identity.shown_date(header))
        stand_ins, series = as_scans(name, dicom)
        return CaseFiles(
            name,
            paths | stand_ins,
            patient=patient,
            patient_source="DICOM id",
            trust=trust,
            opened=opened,
            series=series,
            brain=brain,
            visit=visit,
        )
    name = next(map(_case_name, files.values()), "case")
    return CaseFiles(name, paths, trust=trust, opened=opened, brain=brain)


def _case_name(path: str) -> str:
    """The id in a file's name, or else the name of its folder, after the patient's if it only names a visit."""
    stem, folder = names.image_stem(storage.name(path)) or storage.name(path), storage.parent(path)
    folders = [storage.parent(folder), folder] if names.is_visit(storage.name(folder)) else [folder]
    return names.safe_name(names.parse_stem(stem).case or "_".join(map(storage.name, folders)))
