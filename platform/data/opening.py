"""Open a case's files, wherever they are: in memory, in DICOM series, or in one file or several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.config.sequences import sequence_order
from omtseg.config.task import Task
from omtseg.data import anatomy, images
from omtseg.data.clinical.dicom_volume import read_series
from omtseg.data.find.files import CaseFiles
from omtseg.data.images import nifti, placing
from omtseg.data.images.frame import Grid
from omtseg.errors import InputError

OwnBrain = tuple[NDArray[np.bool_], Grid]  # in RAS order

_HEAD_TO_BRAIN = 1.5  # a head is larger still, and a stripped brain never this much larger than a mask of its tissue


def with_series_opened(files: CaseFiles, modalities: Sequence[str]) -> CaseFiles:
    """Converting DICOM is slow enough to do just once."""
    paths = [files.scans[modality] for modality in files.among(modalities)]
    new = {path: read_series(files.series[path]) for path in paths if path in files.series and path not in files.opened}
    return replace(files, opened=files.opened | new) if new else files


def read_sequences(files: CaseFiles, modalities: Sequence[str]) -> Iterator[tuple[str, nifti.Nifti, int]]:
    """Each sequence with its file and its volume in that file.

    One at a time: each file's memory is then reused for the next, which is quicker than asking for more.
    """
    if missing := [modality for modality in modalities if modality not in files.scans]:
        raise InputError(f"there is no {' or '.join(missing)} scan beside {files.scan_paths[0]}. Add the missing file.")
    path = files.scan_paths[0]
    may_be_large = len(files.channels or ()) > 1 and path.lower().endswith(".nii.gz") and path not in files.twins
    if files.channels and may_be_large and (volumes := nifti.read_volumes(path, len(files.channels))):
        for channel, volume in zip(files.channels, volumes, strict=True):
            if channel in modalities:
                yield channel, volume, 0
    elif files.channels:
        file = read_file(files, path, len(files.channels))
        for modality in modalities:
            yield modality, file, files.channels.index(modality)
    else:
        for modality in modalities:
            yield modality, read_file(files, files.scans[modality], 1), 0


def read_file(files: CaseFiles, path: str, volumes: int, scheme: Task | None = None) -> nifti.Nifti:
    file = files.opened.get(path) or (
        read_series(files.series[path]) if path in files.series else images.read(path, scheme)
    )
    if file.stored.shape[3] != volumes:
        raise InputError(
            f"{path} holds {file.stored.shape[3]} volume(s), not {volumes}. Name each file after its one sequence, "
            "or list a 4D file's sequences in order with --channels flair,t1,t1ce,t2."
        )
    if path in files.twins:
        twin = images.read(files.twins[path])
        if not np.array_equal(file.scaled(file.stored), twin.scaled(twin.stored), equal_nan=True):
            raise InputError(f"{path} and {twin.path} differ, so it is unclear which is meant. Remove one.")
    return file


def read_own_brain(files: CaseFiles) -> OwnBrain | None:
    """The user's brain mask, unless the scans are stripped already. Many releases ship one beside such scans."""
    if files.brain is None:
        return None
    _, scan, volume = next(read_sequences(files, [min(files.scans, key=sequence_order)]))
    scan_grid = Grid.of(scan)
    scan_ml = anatomy.foreground_ml(scan_grid.to_ras(scan.stored[..., volume]), scan_grid.spacing_mm)
    try:
        file = read_file(files, files.brain, 1)
        grid = Grid.of(file)
        mask = grid.to_ras(file.scaled(file.stored[..., 0]) >= 0.5)
        if not mask.any():
            raise InputError(f"{file.path} is empty, so it is no brain mask. Correct it, or remove it.")
    except InputError as error:
        if isinstance(error, storage.StorageError) or scan_ml > anatomy.LARGEST_BRAIN_ML:
            raise
        return None
    spacing_mm = scan_grid.spacing_mm if placing.lacks_affine(grid, beside=scan_grid) else grid.spacing_mm
    mask_ml = np.count_nonzero(mask) * np.prod(spacing_mm) / 1000
    return (mask, grid) if scan_ml > min(_HEAD_TO_BRAIN * mask_ml, anatomy.LARGEST_BRAIN_ML) else None
