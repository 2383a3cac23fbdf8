"""Whether a label map fits its scans and its scheme."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy.findings import Finding, refuse_or_flag
from omtseg.data.anatomy.lattice import Mask, Values, cell_steps, percentiles, pick_cells
from omtseg.data.labels import SCHEMES
from omtseg.metrics.boxes import bounding_box

_LABEL = ("label",)
_MISFIT_REMEDY = "Check that it belongs to these scans, and is not mirrored."
_LEAST_REGION_MM3 = 400.0
_LEAST_REGION_VOXELS = 12
_LEAST_FACES = 150
_LEAST_FIT = 0.55
_CHANCE_FIT = 0.3
_DEPTH_NAMES = ("cavity", "oedema", "non-enhancing core", "enhancing tumour")


def check_label(
    values: NDArray[np.uint8],
    depth: NDArray[np.uint8],
    image: Mapping[str, Values],
    brain: Mask,
    spacing_mm: Sequence[float],
    *,
    scheme: str | None,
    tumour_voxels: int,
    path: str,
    trust: bool = False,
) -> tuple[str, ...]:
    """The reasons to review a label. Clear evidence raises InputError instead, unless `trust` is set.

    `values` are as `scheme` stores them. They and `depth` lie on the grid of the scans in `image`, which may be
    cropped, while `tumour_voxels` counts the whole label.
    """

    def findings() -> Iterator[Finding]:
        # Where the label is in the wrong place, what it covers says nothing about its scheme.
        if misplaced := [*_check_extent(values, brain), *_check_place(depth, brain, tumour_voxels)]:
            yield misplaced[0]
        elif misfit := list(_check_fit(depth, image, brain, spacing_mm)):
            yield from misfit
        elif scheme:
            yield from _check_nesting(depth, spacing_mm, scheme)
            yield from _check_enhancement(values, image, brain, spacing_mm, scheme)

    return refuse_or_flag(findings(), {"label": path}, trust=trust)


def check_nesting(depth: NDArray[np.uint8], spacing_mm: Sequence[float], scheme: str, path: str) -> None:
    """Refuse a mask whose core surrounds its oedema. This is the one check that needs no scans."""
    refuse_or_flag(_check_nesting(depth, spacing_mm, scheme), {"label": path}, trust=False)


def check_label_extent(values: NDArray[Any], brain: Mask, path: str) -> None:
    """Refuse a label that covers the brain. It needs no scheme, so it can explain values that fit none."""
    refuse_or_flag(_check_extent(values, brain), {"label": path}, trust=False)


def _check_extent(values: NDArray[np.uint8], brain: Mask) -> Iterator[Finding]:
    if np.count_nonzero(values) > 0.8 * np.count_nonzero(brain):
        reason = "the label covers the whole brain, so it fits no label scheme"
        yield Finding(reason, "Supply a tumour mask in which healthy tissue is 0.", _LABEL, clear=True)


def _check_place(depth: NDArray[np.uint8], brain: Mask, tumour_voxels: int) -> Iterator[Finding]:
    outside = tumour_voxels - np.count_nonzero(np.logical_and(depth, brain))
    if outside > 0.5 * tumour_voxels:
        reason = (
            f"the label does not fit the scans: it puts {outside / tumour_voxels:.0%} of the tumour outside the brain"
        )
        yield Finding(reason, _MISFIT_REMEDY, _LABEL, clear=True)


def _check_fit(
    depth: NDArray[np.uint8], image: Mapping[str, Values], brain: Mask, spacing_mm: Sequence[float]
) -> Iterator[Finding]:
    fits = outline_fits(depth, image, brain, spacing_mm)
    if not fits or image.keys() == {"t1"}:  # many tumours hardly show on T1
        return
    # FLAIR shows the whole tumour. Other sequences may show only one of its regions, and that faintly.
    unseen = max(fits) < _CHANCE_FIT
    if unseen or ("flair" in image and fits[0] < _LEAST_FIT):
        reason = "the label does not fit the scans: its outline follows no edge in them"
        yield Finding(reason, _MISFIT_REMEDY, _LABEL, clear=unseen and "flair" in image)


def outline_fits(
    depth: NDArray[np.uint8], image: Mapping[str, Values], brain: Mask, spacing_mm: Sequence[float]
) -> list[float]:
    """For each region that is large enough, from the outermost in, how well its outline follows an edge.

    Across each face of the outline, a cell just inside is compared with one just outside. The fit is the share of
    faces that are brighter inside less the share that are darker, in magnitude, in the sequence where that is most.
    """
    steps = cell_steps(brain, spacing_mm)
    labels, inside = np.pad(pick_cells(depth, steps), 2), np.pad(pick_cells(brain, steps), 2)
    strides = np.array(labels.strides) // labels.itemsize
    labelled = np.flatnonzero(labels)

    def voxels(cells: NDArray[np.intp]) -> tuple[NDArray[np.intp], ...]:
        return tuple(
            (index - 2) * step for index, step in zip(np.unravel_index(cells, labels.shape), steps, strict=True)
        )

    fits = []
    for level in range(int(labels.max())):
        region = labelled[labels.take(labelled) > level]
        inner, outer = [], []
        for step in (*strides, *-strides):
            edge = region[labels.take(region + step) <= level]
            inner.append(np.where(labels.take(edge - step) > level, edge - step, edge))
            outer.append(edge + 2 * step)
        pairs = np.array([np.concatenate(inner), np.concatenate(outer)])
        pairs = pairs[:, inside.take(pairs).all(axis=0)]
        if pairs.shape[1] < _LEAST_FACES:
            break
        at = voxels(pairs)
        fits.append(max(_sign_balance(*sequence[at]) for sequence in image.values()))
    return fits


def _sign_balance(inner: Values, outer: Values) -> float:
    """Pairs of equal values, as where the sequence does not reach, count for nothing."""
    brighter, darker = int(np.count_nonzero(inner > outer)), int(np.count_nonzero(inner < outer))
    return abs(brighter - darker) / max(brighter + darker, _LEAST_FACES)


def _check_nesting(depth: NDArray[np.uint8], spacing_mm: Sequence[float], scheme: str) -> Iterator[Finding]:
    """Oedema surrounds the core."""
    depth = depth[bounding_box(depth, 0) or ...]
    present = _sizeable(depth, spacing_mm)
    if 1 not in present or len(present) == 1:
        return
    padded = np.pad(depth, 1)
    faces = np.zeros(16)
    for axis in range(3):
        along = np.moveaxis(padded, axis, 0)
        differs = along[1:] != along[:-1]
        faces += np.bincount(4 * along[1:][differs] + along[:-1][differs], minlength=16) / spacing_mm[axis]
    shared = faces.reshape(4, 4) + faces.reshape(4, 4).T
    exposed = {level: shared[level, 0] / shared[level].sum() for level in present}
    outermost = max(exposed, key=lambda level: exposed[level])
    if exposed[1] < 0.3 and exposed[outermost] > 0.5:
        yield _contradiction(scheme, f"its oedema lies inside its {_DEPTH_NAMES[outermost]}")


def _check_enhancement(
    values: NDArray[np.uint8], image: Mapping[str, Values], brain: Mask, spacing_mm: Sequence[float], scheme: str
) -> Iterator[Finding]:
    """Enhancing tumour is the brightest label on T1CE, and a cavity never is."""
    if "t1ce" not in image or scheme not in SCHEMES:
        return
    labelled = np.flatnonzero(values != 0)
    labels = values.ravel()[labelled]
    present = _sizeable(labels, spacing_mm)
    sparse = tuple(slice(None, None, 2 * step) for step in cell_steps(brain, spacing_mm))

    def medians(volume: NDArray[Any]) -> dict[int, float]:
        """Each label's median, in units of the brain's interquartile range."""
        samples = volume[sparse][brain[sparse]]
        spread = float(np.ptp(percentiles(samples, 25, 75))) if samples.size else 0.0
        inside = volume.ravel()[labelled]
        return {value: float(np.median(inside[labels == value])) / spread if spread else 0.0 for value in present}

    after = medians(image["t1ce"])
    # Blood is bright on T1CE too, but it was so before the contrast agent.
    before = medians(image["t1"]) if "t1" in image else dict.fromkeys(present, 0.0)
    for bright, dim in itertools.permutations(present, 2):
        brighter, dimmer = SCHEMES[scheme][bright], SCHEMES[scheme][dim]
        if dimmer == 3:
            margin = 0.3 if brighter == 2 else 0.6
        elif brighter == 0 and dimmer == 1:
            margin = 0.6
        else:
            continue
        if after[bright] > after[dim] + margin and after[bright] - before[bright] > after[dim] - before[dim]:
            evidence = f"its {_DEPTH_NAMES[brighter]} is brighter on T1CE than its {_DEPTH_NAMES[dimmer]}"
            yield _contradiction(scheme, evidence)
            return


def _contradiction(scheme: str, evidence: str) -> Finding:
    return Finding(
        f"the label contradicts the anatomy: read as {scheme}, {evidence}",
        "Its labels seem permuted. Name their real scheme with --labels SCHEME, or get the official files.",
        _LABEL,
        clear=True,
    )


def _sizeable(labels: NDArray[np.uint8], spacing_mm: Sequence[float]) -> list[int]:
    """The non-zero labels with enough voxels to judge."""
    least = max(_LEAST_REGION_MM3 / float(np.prod(spacing_mm)), _LEAST_REGION_VOXELS)
    return [label for label in range(1, 5) if np.count_nonzero(labels == label) >= least]
