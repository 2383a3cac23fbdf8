"""Whether the brain has a possible size, and whether every sequence covers all of it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.data.anatomy.findings import Finding
from omtseg.data.anatomy.lattice import Lattice, dilated, enclosed, eroded

LARGEST_BRAIN_ML = 2300
_NEWBORN_BRAIN_ML = 300
_INFANT_BRAIN_ML = 600
_ADULT_BRAIN_ML = (1050, 2000)
_ADULT_EXTENT_MM = (105, 200)
_POSSIBLE_BRAIN_ML = (5, 5000)
_LONGEST_BRAIN_MM = 230
_POSSIBLE_LENGTH_MM = 400
_MOST_ELONGATION = 1.6
_LEAST_COVERAGE = 0.95
_CLEARLY_PARTIAL_COVERAGE = 0.25
_LARGEST_CUT = 0.45
_ENDS = (("left", "right"), ("back", "front"), ("bottom", "top"))


def check_size(lattice: Lattice, spacing_mm: tuple[float, ...], *, size_stated: bool) -> Iterator[Finding]:
    """Without `size_stated` the voxel size is only a default, which nothing but an ordinary adult brain bears out."""
    brain_ml = np.count_nonzero(lattice.brain) * float(lattice.cell_mm.prod()) / 1000
    extent_mm = np.array([len(areas) for areas in _sections(lattice)]) * lattice.cell_mm
    # A header that lost its voxel size says 1 mm. At 1.5 mm, that makes an adult's brain the size of a newborn's.
    smallest_ml = _INFANT_BRAIN_ML if spacing_mm == (1, 1, 1) else _NEWBORN_BRAIN_ML
    in_shape = extent_mm.max() <= min(_LONGEST_BRAIN_MM, _MOST_ELONGATION * extent_mm.min())
    is_adult = _ADULT_BRAIN_ML[0] <= brain_ml <= _ADULT_BRAIN_ML[1] and all(
        _ADULT_EXTENT_MM[0] <= mm <= _ADULT_EXTENT_MM[1] for mm in extent_mm
    )
    if in_shape and smallest_ml <= brain_ml <= LARGEST_BRAIN_ML and (size_stated or is_adult):
        return
    possible = _POSSIBLE_BRAIN_ML[0] <= brain_ml <= _POSSIBLE_BRAIN_ML[1] and extent_mm.max() <= _POSSIBLE_LENGTH_MM
    size = f"{brain_ml:,.{0 if brain_ml >= 10 else 1}f} mL and {'×'.join(f'{mm:.0f}' for mm in extent_mm)} mm"
    cause = f"the voxel size of {'×'.join(f'{mm:.3g}' for mm in spacing_mm)} mm seems wrong"
    if possible and brain_ml > LARGEST_BRAIN_ML:
        cause += ", or the skull is still on"
    if not size_stated:
        cause += " (the headers hold only the identity affine)"
    yield Finding(
        f"the brain measures {size}, so {cause}",
        "Correct the voxel size in the headers, or convert the scans again from their source.",
        lattice.names,
        clear=not possible,
    )


def check_cut(lattice: Lattice) -> Iterator[Finding]:
    """A whole brain tapers at each end. One that the field of view cut short ends in a wide, flat face."""
    ends = [end for end, share in end_faces(lattice).items() if share > _LARGEST_CUT]
    if ends:
        reason = f"the scans cover only part of the brain: it is cut off at the {' and the '.join(ends)}"
        yield Finding(reason, "Supply scans of the whole brain.", lattice.names)


def end_faces(lattice: Lattice) -> dict[str, float]:
    """The area of the brain's last section at each end, as a share of its widest section."""
    return {
        end: float(area / areas.max())
        for ends, areas in zip(_ENDS, _sections(lattice), strict=True)
        for end, area in zip(ends, (areas[0], areas[-1]), strict=True)
    }


def check_coverage(lattice: Lattice) -> Iterator[Finding]:
    for name, share in zip(lattice.names, coverage(lattice), strict=True):
        if share < _LEAST_COVERAGE:
            yield Finding(
                f"{name} covers only {share:.0%} of the brain",
                "Supply a scan of the whole brain.",
                (name,),
                clear=share < _CLEARLY_PARTIAL_COVERAGE,
            )


def coverage(lattice: Lattice) -> list[float]:
    """The share of the brain that each sequence covers. Thin gaps, as at the surface, are ignored."""
    shares = []
    for name, covered in zip(lattice.names, lattice.covered, strict=True):
        gaps = lattice.brain & ~covered
        if name not in GLIOMA_SEQUENCES:  # a computed map may be zero in the ventricles or a cavity
            gaps &= ~enclosed(covered)
        thick = eroded(gaps)
        if thick.any():
            thick = gaps & dilated(dilated(thick))
        shares.append(1 - float(np.count_nonzero(thick) / np.count_nonzero(lattice.brain)))
    return shares


def _sections(lattice: Lattice) -> list[NDArray[np.intp]]:
    """Along each axis, the cells in each section from one end of the brain to the other. Specks do not count."""
    sections = []
    for others in ((1, 2), (0, 2), (0, 1)):
        areas = lattice.brain.sum(axis=others)
        filled = np.flatnonzero(areas >= 0.01 * areas.max())
        sections.append(areas[filled[0] : filled[-1] + 1])
    return sections
