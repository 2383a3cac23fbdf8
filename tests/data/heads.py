"""Phantoms as a scanner gives them: with a skull, in thick slices, and with each sequence somewhere else."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.phantoms import make_phantom
from tests.data.cases import save

# For each sequence: voxel sides, the tilt of its slices in degrees, and how the head has moved (mm, then degrees).
PROTOCOL = {
    "flair": ((2.5, 2.5, 5.0), 12, (7, -9, 5), (6, 0, -4)),
    "t1": ((3.0, 3.0, 4.0), 0, (-3, 4, 12), (-3, 2, 0)),
    "t1ce": ((2.5, 2.5, 4.0), -6, (0, 0, 0), (0, 0, 0)),
    "t2": ((2.5, 2.5, 6.0), 12, (0, 15, -6), (0, 0, 8)),
}
_FIELD_MM = (200, 230, 190)


@dataclass(frozen=True)
class Series:
    voxels: np.ndarray
    affine: np.ndarray  # as its header has it
    pose: np.ndarray  # from the header's millimetres to the phantom's, which are also the T1CE's

    def seen(self, volume):
        """A mask of the phantom on this grid."""
        return _sampled(volume, self.pose @ self.affine, self.voxels.shape, order=0)


@functools.cache
def brain_phantom():
    return make_phantom(0, (80, 92, 76), (2.5, 2.5, 2.5))


@functools.cache
def series(sequence, skull=True):
    volume = brain_phantom().image[GLIOMA_SEQUENCES.index(sequence)]
    if skull:
        gap_mm, tissue = _gap_mm(), np.median(volume[volume > 0])
        volume = volume + tissue * (0.08 * ((gap_mm > 0) & (gap_mm <= 9)) + 1.5 * ((gap_mm > 9) & (gap_mm <= 16)))
    sides_mm, tilt, shift_mm, degrees = PROTOCOL[sequence]
    shape = tuple(np.divide(_FIELD_MM, sides_mm).astype(int))
    affine = rigid((0, 0, 0), (tilt, 0, 0)) @ np.diag([*sides_mm, 1])
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    pose = rigid(shift_mm, degrees)
    voxels = _sampled(volume, pose @ affine, shape, order=1)
    if skull:
        voxels = np.abs(voxels + np.random.default_rng(0).normal(0, 0.02 * tissue, shape))
    return Series(np.rint(voxels).astype(np.int16), affine, pose)


def write_study(folder, sequences=GLIOMA_SEQUENCES, *, skull=True, label_on=None, brain_on=None):
    """A case in a folder of its own, with a label and a brain mask on the grids of the named sequences."""
    for name in sequences:
        save(folder / f"{name}.nii.gz", series(name, skull).voxels, series(name, skull).affine)
    labels = np.array((0, 2, 1, 4), np.uint8)[brain_phantom().labels]
    for role, on, mask in (("seg", label_on, labels), ("brainmask", brain_on, true_brain())):
        if on:
            save(folder / f"{role}.nii.gz", series(on, skull).seen(mask), series(on, skull).affine)
    return folder


def true_brain():
    return (brain_phantom().image[0] > 0).astype(np.uint8)


def on_frame(mask, frame):
    """A mask of the phantom on a case's arrays."""
    return _sampled(mask, frame.affine, frame.shape, order=0)


def rigid(shift_mm, degrees):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), shift_mm
    return pose


@functools.cache
def _gap_mm():
    return ndimage.distance_transform_edt(true_brain() == 0, sampling=2.5)


def _sampled(volume, to_mm, shape, order):
    return ndimage.affine_transform(
        volume, np.linalg.solve(brain_phantom().affine, to_mm), output_shape=shape, order=order
    )
