"""Synthetic brains with gliomas, for the demo, the tests and the pictures. None derives from a real scan.

The anatomy is a function of position, so one seed gives the same brain at any voxel size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray
from scipy import ndimage

from omtseg import storage
from omtseg.config.schemes import SCHEMES
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.find.descriptions import dataset_json
from omtseg.data.images import nifti
from omtseg.data.labels import to_values

Field = NDArray[np.float32]

_BRAIN_RADII_MM = np.array([69.0, 85.0, 66.0])
# Intensities in the order of GLIOMA_SEQUENCES: FLAIR, T1, T1CE, T2.
_WHITE = (0.42, 0.72, 0.62, 0.30)
_GREY = (0.54, 0.52, 0.49, 0.46)
_FLUID = (0.12, 0.17, 0.16, 1.00)
_VESSEL = (0.30, 0.36, 1.35, 0.35)
_OEDEMA = (0.92, 0.55, 0.50, 0.70)
_ENHANCING = (0.76, 0.50, 1.25, 0.56)
_NECROSIS = (0.62, 0.30, 0.28, 0.92)
_SOLID_CORE = (0.78, 0.38, 0.35, 0.84)


@dataclass(frozen=True, eq=False)
class Phantom:
    image: Field  # (4, I, J, K) in RAS order: whole numbers, positive in the brain and zero outside
    labels: NDArray[np.uint8]  # 1 oedema, 2 non-enhancing core, 3 enhancing tumour
    affine: NDArray[np.float64]


def make_phantom(
    seed: int,
    shape: Sequence[int] = (48, 56, 48),
    spacing_mm: Sequence[float] = (3.0, 3.0, 3.0),
    tumour: bool = True,
    enhancing: bool = True,
) -> Phantom:
    """A brain of adult size, or shrunk to fit the grid. Without `enhancing` its tumour is of low grade, with no ET."""
    rng = np.random.default_rng(seed)
    extent_mm = np.multiply(shape, spacing_mm)
    radii_mm = np.minimum(_BRAIN_RADII_MM, 0.45 * extent_mm) * rng.uniform(0.92, 1.0, 3)
    space = _Space(shape, np.divide(spacing_mm, radii_mm), rng)
    image, inward = _healthy_brain(space)
    brain = inward > 0
    labels = np.zeros(tuple(shape), np.uint8)
    if tumour:
        labels = _grow_tumour(_Space(shape, space.steps, np.random.default_rng([seed, 1])), image, inward, enhancing)
    texture = 0.02 * space.noise(12)
    for channel in image:
        channel *= 1 + 0.04 * space.noise(1.5) + texture  # the first is the coil's bias field
        channel += 0.018 * rng.standard_normal(channel.shape, np.float32)
        channel[...] = np.rint(np.maximum(channel * rng.uniform(600, 1400), 1)) * brain
    affine = np.diag([*spacing_mm, 1.0])
    affine[:3, 3] = (np.asarray(spacing_mm) - extent_mm) / 2
    return Phantom(image, labels, affine)


def write_phantoms(
    folder: str,
    count: int,
    *,
    seed: int = 0,
    shape: Sequence[int] = (48, 56, 48),
    spacing_mm: Sequence[float] = (3.0, 3.0, 3.0),
    scheme: str = "brats2023",
) -> list[str]:
    """Write `count` labelled cases and return their folders. Different seeds share no case and no name."""
    folders = []
    for index in range(count):
        phantom = make_phantom(seed * 1_000_000 + index, shape, spacing_mm)
        folders.append(write_phantom(storage.join(str(folder), f"phantom-{seed}-{index:03d}"), phantom, scheme))
    return folders


def write_phantom(folder: str, phantom: Phantom, scheme: str = "brats2023") -> str:
    """Write one case as `<folder's name>_{flair,t1,t1ce,t2,seg}.nii.gz`, with a dataset.json that names the scheme."""
    header = Nifti1Header()
    header.set_data_shape(phantom.labels.shape)
    header.set_qform(phantom.affine, "scanner")
    header.set_sform(phantom.affine, "scanner")
    header.set_xyzt_units("mm")
    volumes: dict[str, NDArray[Any]] = dict(zip(GLIOMA_SEQUENCES, phantom.image.astype(np.int16), strict=True))
    volumes["seg"] = to_values(phantom.labels, SCHEMES[scheme])
    for role, volume in volumes.items():
        storage.write_bytes(storage.join(folder, f"{storage.name(folder)}_{role}.nii.gz"), nifti.encode(volume, header))
    storage.write_json(storage.join(folder, dataset_json.FILE_NAME), dataset_json.describe_labels(SCHEMES[scheme]))
    return folder


class _Space:
    """The grid in units of the brain's radii, centred on the brain: x to the right, y forwards, z up."""

    def __init__(self, shape: Sequence[int], steps: NDArray[np.float64], rng: np.random.Generator) -> None:
        self.steps, self.rng = steps, rng
        self.axes = [(np.arange(size) - (size - 1) / 2) * step for size, step in zip(shape, steps, strict=True)]
        self.x, self.y, self.z = np.ix_(*(axis.astype(np.float32) for axis in self.axes))
        self.voxel = float(steps.mean())

    def noise(self, frequency: float, waves: int = 32) -> Field:
        """A smooth field of unit variance: plane waves in random directions, of about `frequency` radians a radius."""
        directions = self.rng.standard_normal((3, waves))
        directions *= frequency * self.rng.uniform(0.8, 1.2, waves) / np.linalg.norm(directions, axis=0)
        x, y, z = (np.exp(1j * np.outer(axis, wave)) for axis, wave in zip(self.axes, directions, strict=True))
        phases = np.exp(2j * np.pi * self.rng.random(waves)) * np.sqrt(2 / waves)
        # Plane waves are separable, so their sum is one matrix product.
        xy = (x[:, None] * y * phases).astype(np.complex64).view(np.float32)
        return np.asarray(xy @ z.conj().astype(np.complex64).view(np.float32).T)

    def magnified(self, field: Field, factor: Field) -> Field:
        """`field` at each position times `factor`."""
        positions = zip((self.x, self.y, self.z), self.steps.tolist(), field.shape, strict=True)
        indices = [at * factor / step + (size - 1) / 2 for at, step, size in positions]
        return np.asarray(ndimage.map_coordinates(field, indices, order=1, mode="nearest"))

    def ellipsoid(self, centre: Sequence[Any], radii: Sequence[float], mirrored: bool = False) -> Field:
        """0 at the centre and 1 on the surface. If `mirrored`, there is one in each hemisphere."""
        position = (np.abs(self.x) if mirrored else self.x, self.y, self.z)
        squares = [((at - mid) / radius) ** 2 for at, mid, radius in zip(position, centre, radii, strict=True)]
        return np.asarray(np.sqrt(squares[0] + squares[1] + squares[2]), np.float32)

    def inside(self, distance: Field, blur: float = 0.0) -> Field:
        """The share of each voxel on the positive side of a signed distance."""
        return np.clip(0.5 + distance / np.float32(self.voxel + blur), 0, 1)


def _paint(image: Field, tissue: Sequence[float], share: Field) -> None:
    for channel, intensity in zip(image, tissue, strict=True):
        channel += share * (intensity - channel)


def _healthy_brain(space: _Space) -> tuple[Field, Field]:
    """The four sequences, and each voxel's distance inwards from the brain's surface."""
    x, y, z = space.x, space.y, space.z
    narrowed = np.abs(x) * (1 + 0.10 * y)  # the forehead is narrower than the back
    flattened = np.abs(z - 0.1) / np.where(z > 0.1, np.float32(0.9), 0.7 - 0.14 * y)  # and the base is flat
    cerebrum = 1 - (narrowed**2.2 + np.abs(y) ** 2.2 + flattened**2.2) ** (1 / 2.2)
    cerebellum = 0.4 * (1 - space.ellipsoid((0, -0.48, -0.62), (0.66, 0.38, 0.34)))
    stem = 0.2 * (1 - space.ellipsoid((0, -0.12, -0.58), (0.19, 0.17, 0.42)))
    inward = np.maximum(np.maximum(cerebrum, cerebellum), stem) + 0.008 * space.noise(5)
    image = np.empty((len(GLIOMA_SEQUENCES), *inward.shape), np.float32)
    image[:] = np.reshape(_WHITE, (-1, 1, 1, 1))

    # Sulci follow the zero set of a random field that changes little with depth. The fissure parts the hemispheres.
    folds = space.magnified(space.noise(20), 1 / (1 - 0.45 * np.clip(inward, 0, 0.6)))
    to_sulcus = np.abs(folds) / 17 + 0.4 * np.maximum(inward - 0.22 - 0.05 * space.noise(9), 0)
    bridge = np.maximum(1 - space.ellipsoid((0, 0, -0.12), (0.5, 0.5, 0.52)), 0)
    to_fluid = np.minimum(np.minimum(to_sulcus, np.abs(x) + 0.6 * bridge), inward)
    _paint(image, _GREY, space.inside(0.05 - to_fluid, 0.015))
    for centre, radii in (((0.15, -0.12, -0.02), (0.11, 0.16, 0.12)), ((0.35, 0.10, -0.02), (0.08, 0.19, 0.13))):
        _paint(image, _GREY, 0.7 * space.inside(0.11 * (1 - space.ellipsoid(centre, radii, mirrored=True)), 0.03))
    _paint(image, _FLUID, 0.85 * space.inside(space.rng.uniform(0.006, 0.014) - to_fluid, 0.008))

    width = space.rng.uniform(0.07, 0.11)
    arch = (0.10 + 0.62 * (y - 0.06) ** 2, -0.04, 0.22 - 0.75 * y**2)
    ventricles = width * (1 - space.ellipsoid(arch, (width, 0.48, 0.13), mirrored=True))
    _paint(image, _FLUID, space.inside(ventricles))
    vessels = space.inside(0.02 - np.hypot(to_fluid, np.abs(space.noise(6)) / 5))
    _paint(image, _VESSEL, vessels)
    return image, inward


def _grow_tumour(space: _Space, image: Field, inward: Field, enhancing: bool) -> NDArray[np.uint8]:
    """Paint a core within oedema into one hemisphere, and return its labels."""
    rng = space.rng
    centre = np.array([rng.choice([-1, 1]) * rng.uniform(0.3, 0.48), rng.uniform(-0.45, 0.42), rng.uniform(0.0, 0.4)])
    size = rng.uniform(0.2, 0.31)
    radii = size * rng.uniform(0.85, 1.15, 3) * [1, 0.85, 1]
    core = size * (
        1 - space.ellipsoid(centre.tolist(), radii.tolist()) + 0.11 * space.noise(9) + 0.04 * space.noise(24)
    )
    core = np.minimum(core, inward - 0.07)
    spread = rng.uniform(0.11, 0.19) * np.clip(1 + 0.35 * space.noise(6) + 0.22 * space.noise(19), 0.35, 2)
    whole = np.minimum(core + spread, inward - 0.025)
    texture = 1 + 0.05 * space.noise(24)

    def paint(tissue: Sequence[float], share: Field) -> None:
        _paint(image, np.multiply(tissue, rng.uniform(0.94, 1.06, len(tissue))).tolist(), share)

    paint(_OEDEMA, 0.92 * space.inside(whole, 0.02))
    labels: NDArray[np.uint8] = (whole > 0).astype(np.uint8)
    labels[core > 0] = 3 if enhancing else 2
    paint(_ENHANCING if enhancing else _SOLID_CORE, space.inside(core))
    if enhancing:
        necrosis = core - size * rng.uniform(0.28, 0.42) * np.clip(1 + 0.25 * space.noise(20), 0.6, 1.4)
        paint(_NECROSIS, space.inside(necrosis))
        labels[necrosis > 0] = 2
    image *= np.where(core > 0, texture, np.float32(1))
    return labels
