"""Read an image in any supported format. Each arrives as a `Nifti`, so nothing else needs to know the formats."""

from omtseg.config.task import Task
from omtseg.data.images import itk, nifti


def read(path: str, task: Task | None = None) -> nifti.Nifti:
    """Read NIfTI, NRRD or MetaImage, by the name's ending. Every fault is an InputError that names the file.

    The segments of a Slicer file are matched to the classes of `task` by their names.
    """
    return itk.read(path, task) if path.lower().endswith(itk.SUFFIXES) else nifti.read(path)


def stored_files(path: str) -> tuple[str, ...]:
    """The files that hold the image: `path`, and the voxels' file if it is a detached header."""
    return (path, *itk.data_files(path)) if path.lower().endswith(itk.SUFFIXES) else (path,)
