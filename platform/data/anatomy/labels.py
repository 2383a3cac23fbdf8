"""Whether a label map fits its scans and its scheme."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.schemes import is_glioma
from omtseg.config.task import CAVITY, CYST, ENHANCING, NECROSIS, OEDEMA, Task
from omtseg.data.anatomy.findings import Finding, refuse_or_flag
from omtseg.data.anatomy.lattice import Mask, Values, cell_steps, percentiles, pick_cells
from omtseg.data.labels import Labels, in_region
from omtseg.metrics.boxes import bounding_box

_LABEL = ("label",)
_MISFIT_REMEDY = "Check that it belongs to these scans, and is not mirrored."
_LEAST_REGION_MM3 = 400.0
_LEAST_REGION_VOXELS = 12
_LEAST_FACES = 150
_LEAST_FIT = 0.55
_CHANCE_FIT = 0.3
# How much brighter on T1CE the first tissue must be than the second, in interquartile ranges, to show a wrong scheme.
_BRIGHTER_BY = {
    (NECROSIS, ENHANCING): 0.3,
    (CYST, ENHANCING): 0.3,
    (OEDEMA, ENHANCING): 0.6,
    (CAVITY, ENHANCING): 0.6,
    (CAVITY, OEDEMA): 0.6,
}


def check_label(
    labels: Labels,
    image: Mapping[str, Values],
    brain: Mask,
    spacing_mm: Sequence[float],
    *,
    task: Task | None,
    tumour_voxels: int,
    path: str,
    trust: bool = False,
) -> tuple[str, ...]:
    """The reasons to review a label. Clear evidence raises InputError instead, unless `trust` is set.

    `labels` are the task's class indices, or 1 for any tumour while the task is unknown. They lie on the grid of the
    scans in `image`, which may be cropped, while `tumour_voxels` counts the whole label. A check of a tissue applies
    only where the task has that tissue.
    """

    def findings() -> Iterator[Finding]:
        # Where the label is in the wrong place, what it covers says nothing about its scheme.
        if misplaced := [*_check_extent(labels, brain), *_check_place(labels, brain, tumour_voxels)]:
            yield misplaced[0]
        elif misfit := list(_check_fit(labels, image, brain, spacing_mm, task)):
            yield from misfit
        elif task:
            yield from _check_nesting(labels, spacing_mm, task)
            yield from _check_enhancement(labels, image, brain, spacing_mm, task)
            yield from _check_necrosis_alone(labels, task)

    return refuse_or_flag(findings(), {"label": path}, trust=trust)


def check_nesting(labels: Labels, spacing_mm: Sequence[float], task: Task, path: str) -> None:
    """Refuse a mask whose core surrounds its oedema. This is the one check that needs no scans."""
    refuse_or_flag(_check_nesting(labels, spacing_mm, task), {"label": path}, trust=False)


def check_label_extent(values: NDArray[Any], brain: Mask, path: str) -> None:
    """Refuse a label that covers the brain. It needs no scheme, so it can explain values that fit none."""
    refuse_or_flag(_check_extent(values, brain), {"label": path}, trust=False)


def _check_extent(values: NDArray[np.uint8], brain: Mask) -> Iterator[Finding]:
    if np.count_nonzero(values) > 0.8 * np.count_nonzero(brain):
        reason = "the label covers the whole brain, so it fits no label scheme"
        yield Finding(reason, "Supply a tumour mask in which healthy tissue is 0.", _LABEL, clear=True)


def _check_place(labels: Labels, brain: Mask, tumour_voxels: int) -> Iterator[Finding]:
    outside = tumour_voxels - np.count_nonzero(np.logical_and(labels, brain))
    if outside > 0.5 * tumour_voxels:
        reason = (
            f"the label does not fit the scans: it puts {outside / tumour_voxels:.0%} of the tumour outside the brain"
        )
        yield Finding(reason, _MISFIT_REMEDY, _LABEL, clear=True)


def _check_fit(
    labels: Labels, image: Mapping[str, Values], brain: Mask, spacing_mm: Sequence[float], task: Task | None
) -> Iterator[Finding]:
    if not image.keys() & {"flair", "t2"}:
        # Elsewhere a lesion may well be invisible, unless the label itself says that it enhances.
        enhancing = task.index_of_tissue(ENHANCING) if task and "t1ce" in image else None
        if not (enhancing and outline_fits(labels, [(enhancing,)], image, brain, spacing_mm)):
            return
    regions = [task.indices(name) for name in task.region_names] if task else [(1,)]
    fits = outline_fits(labels, regions, image, brain, spacing_mm)
    if not fits:
        return
    # FLAIR shows the whole of a tumour with oedema. Other sequences may show only one of its regions, and that faintly.
    on_flair = "flair" in image and (task is None or task.index_of_tissue(OEDEMA) is not None)
    unseen = max(fits) < _CHANCE_FIT
    if unseen or (on_flair and fits[0] < _LEAST_FIT):
        reason = "the label does not fit the scans: its outline follows no edge in them"
        yield Finding(reason, _MISFIT_REMEDY, _LABEL, clear=unseen and on_flair)


def outline_fits(
    labels: Labels,
    regions: Sequence[Sequence[int]],
    image: Mapping[str, Values],
    brain: Mask,
    spacing_mm: Sequence[float],
) -> list[float]:
    """For each region, given by its class indices, that is large enough: how well its outline follows an edge.

    Across each face of the outline, a cell just inside is compared with one just outside. The fit is the share of
    faces that are brighter inside less the share that are darker, in magnitude, in the sequence where that is most.
    """
    steps = cell_steps(brain, spacing_mm)
    labels, inside = np.pad(pick_cells(labels, steps), 2), np.pad(pick_cells(brain, steps), 2)
    strides = np.array(labels.strides) // labels.itemsize
    labelled = np.flatnonzero(labels)

    def voxels(cells: NDArray[np.intp]) -> tuple[NDArray[np.intp], ...]:
        return tuple(
            (index - 2) * step for index, step in zip(np.unravel_index(cells, labels.shape), steps, strict=True)
        )

    fits = []
    for indices in regions:
        region = labelled[in_region(labels.take(labelled), indices)]
        inner, outer = [], []
        for step in (*strides, *-strides):
            edge = region[~in_region(labels.take(region + step), indices)]
            inner.append(np.where(in_region(labels.take(edge - step), indices), edge - step, edge))
            outer.append(edge + 2 * step)
        pairs = np.array([np.concatenate(inner), np.concatenate(outer)])
        pairs = pairs[:, inside.take(pairs).all(axis=0)]
        if pairs.shape[1] < _LEAST_FACES:
            continue
        at = voxels(pairs)
        fits.append(max(_sign_balance(*sequence[at]) for sequence in image.values()))
    return fits


def _sign_balance(inner: Values, outer: Values) -> float:
    """Pairs of equal values, as where the sequence does not reach, count for nothing."""
    brighter, darker = int(np.count_nonzero(inner > outer)), int(np.count_nonzero(inner < outer))
    return abs(brighter - darker) / max(brighter + darker, _LEAST_FACES)


def _check_nesting(labels: Labels, spacing_mm: Sequence[float], task: Task) -> Iterator[Finding]:
    """Oedema surrounds the core."""
    oedema = task.index_of_tissue(OEDEMA)
    labels = labels[bounding_box(labels) or ...]
    present = _sizeable(labels, spacing_mm, task)
    cores = [index for index in present if task.classes[index - 1].tissue in (NECROSIS, ENHANCING, CYST)]
    if oedema not in present or not cores:
        return
    count = len(task.classes) + 1
    padded = np.pad(labels, 1)
    if cavity := task.index_of_tissue(CAVITY):
        padded[padded == cavity] = 0  # it is no tumour, so what borders on it is exposed
    faces = np.zeros(count**2)
    for axis in range(3):
        along = np.moveaxis(padded, axis, 0)
        differs = along[1:] != along[:-1]
        pairs = count * along[1:][differs].astype(int) + along[:-1][differs]
        faces += np.bincount(pairs, minlength=count**2) / spacing_mm[axis]
    shared = faces.reshape(count, count) + faces.reshape(count, count).T
    exposed = {index: shared[index, 0] / shared[index].sum() for index in (oedema, *cores)}
    outermost = max(cores, key=lambda index: exposed[index])
    if exposed[oedema] < 0.3 and exposed[outermost] > 0.5:
        yield _contradiction(task, f"its oedema lies inside its {task.classes[outermost - 1].tissue}")


def _check_necrosis_alone(labels: Labels, task: Task) -> Iterator[Finding]:
    """A tumour with neither oedema nor enhancement is rare, and a binary mask read as BraTS's labels is not."""
    necrosis = task.index_of_value.get(1)
    if is_glioma(task) and necrosis == task.index_of_tissue(NECROSIS):
        found = labels[labels != 0]
        if found.size and (found == necrosis).all():
            reason = f"the label has only the value 1, which {task.name} reads as necrosis, so it may be a binary mask"
            yield Finding(reason, "If it is, use --labels binary.", _LABEL, clear=False)


def _check_enhancement(
    labels: Labels, image: Mapping[str, Values], brain: Mask, spacing_mm: Sequence[float], task: Task
) -> Iterator[Finding]:
    """Enhancing tumour is the brightest label on T1CE, and a cavity never is."""
    if "t1ce" not in image or len(task.classes) == 1:
        return
    labelled = np.flatnonzero(labels != 0)
    labels = labels.ravel()[labelled]
    present = _sizeable(labels, spacing_mm, task)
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
        brighter, dimmer = task.classes[bright - 1].tissue, task.classes[dim - 1].tissue
        if (margin := _BRIGHTER_BY.get((brighter, dimmer))) is None:
            continue
        if after[bright] > after[dim] + margin and after[bright] - before[bright] > after[dim] - before[dim]:
            yield _contradiction(task, f"its {brighter} is brighter on T1CE than its {dimmer}")
            return


def _contradiction(task: Task, evidence: str) -> Finding:
    return Finding(
        f"the label contradicts the anatomy: read as {task.name}, {evidence}",
        "Its labels seem permuted. Name their real scheme with --labels SCHEME, or get the official files.",
        _LABEL,
        clear=True,
    )


def _sizeable(labels: Labels, spacing_mm: Sequence[float], task: Task) -> list[int]:
    """The class indices with enough voxels to judge."""
    least = max(_LEAST_REGION_MM3 / float(np.prod(spacing_mm)), _LEAST_REGION_VOXELS)
    return [label for label in range(1, len(task.classes) + 1) if np.count_nonzero(labels == label) >= least]
