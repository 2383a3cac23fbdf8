"""Every check of a case's scans, in the order that names the cause rather than its symptoms."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from omtseg.data.anatomy.alignment import check_alignment
from omtseg.data.anatomy.bias import check_bias
from omtseg.data.anatomy.contrast import check_contrast
from omtseg.data.anatomy.copies import check_copies
from omtseg.data.anatomy.extent import check_coverage, check_cut, check_size
from omtseg.data.anatomy.findings import Finding, refuse_or_flag
from omtseg.data.anatomy.lattice import Lattice, Mask, Values, structural_channels
from omtseg.data.anatomy.skull import SKULL_REMEDY, has_skull


def check_scans(
    image: Values,
    brain: Mask,
    spacing_mm: Sequence[float],
    paths: Mapping[str, str],
    *,
    trust: bool = False,
    size_stated: bool = True,
) -> tuple[str, ...]:
    """The reasons to review a (C, I, J, K) image in RAS order. `paths` gives each channel's sequence and file.

    Clear evidence raises InputError instead, unless `trust` is set. No label is involved.
    `size_stated` is False where `spacing_mm` is merely what a file without an affine gives.
    """
    findings = scan_findings(tuple(paths), image, brain, spacing_mm, size_stated=size_stated)
    return refuse_or_flag(findings, paths, trust=trust)


def scan_findings(
    names: tuple[str, ...],
    image: Values,
    brain: Mask,
    spacing_mm: Sequence[float],
    *,
    size_stated: bool = True,
    file_spacing_mm: tuple[float, ...] | None = None,
    only_curable: bool = False,
) -> list[Finding]:
    """What `check_scans` judges by. With `only_curable`, just the skull and the alignment are looked at."""
    with np.errstate(over="ignore", invalid="ignore"):  # intensities near the limit of float32
        return list(
            _findings(
                names,
                image,
                brain,
                tuple(spacing_mm),
                file_spacing_mm or tuple(spacing_mm),
                size_stated=size_stated,
                only_curable=only_curable,
            )
        )


def _findings(
    names: tuple[str, ...],
    image: Values,
    brain: Mask,
    spacing_mm: tuple[float, ...],
    file_spacing_mm: tuple[float, ...],
    *,
    size_stated: bool,
    only_curable: bool,
) -> Iterator[Finding]:
    if has_skull([image[channel] for channel in structural_channels(names)], brain, spacing_mm):
        reason = "a layer of bone lies under the surface, so the skull is still on"
        yield Finding(reason, SKULL_REMEDY, names[:1], clear=True, cure="stripping")
        return
    lattice = Lattice.of(names, image, brain, spacing_mm)
    misaligned = list(check_alignment(lattice))
    yield from misaligned
    if only_curable:
        return
    # A sequence that has moved leaves part of the brain uncovered, and enlarges what any of them covers.
    if not misaligned:
        yield from check_coverage(lattice)
    yield from list(check_cut(lattice)) or check_size(lattice, file_spacing_mm, size_stated=size_stated)
    copies = list(check_copies(lattice))
    biased = list(check_bias(lattice.structural))
    yield from copies
    if not (copies or misaligned):
        yield from check_contrast(lattice.structural, certain=not biased)
    yield from biased
