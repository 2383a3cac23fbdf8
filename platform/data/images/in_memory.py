"""A nibabel image, as if it had been read from a file."""

import numpy as np
from nibabel.nifti1 import Nifti1Image
from nibabel.spatialimages import HeaderDataError, SpatialImage

from omtseg.data.images import nifti
from omtseg.errors import InputError


def from_nibabel(image: SpatialImage, name: str) -> nifti.Nifti:
    """The image's present voxels and affine, whatever its header says of their type. Messages call it `name`."""
    if image.affine is None:
        raise InputError(f"{name} has no affine, so its voxel size is unknown. Give it that of its scan.")
    shape = nifti.checked_shape(name, image.shape)
    with nifti.explained(name):
        voxels = np.asanyarray(image.dataobj)
    if voxels.dtype.kind not in "iuf":
        raise InputError(f"{name} holds voxels of the type {voxels.dtype}. Convert it to real numbers.")
    try:
        header = Nifti1Image(voxels, image.affine, image.header, dtype=np.float32).header
    except HeaderDataError as error:
        raise InputError(f"{name} has no usable affine ({error}). Give it that of its scan.") from None
    return nifti.Nifti(name, header, np.asfortranarray(voxels).reshape(shape, order="F"), 1.0, 0.0, extensions=b"")
