"""Checks that judge files by what they show: a skull, sequences under each other's names, permuted labels.

Each refuses only on clear evidence, and works on a lattice of about 4 mm, so it costs a few milliseconds. All are
blind to the scale of intensities. `benchmarks/anatomy.py` measures their false alarms and catch rates.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.labels import SCHEMES
from omtseg.errors import InputError

Samples = Mapping[str, NDArray[Any]]

SKULL_REMEDY = "The scans need registration to one grid and skull stripping first (see docs/data.md)."
_LAST_REMEDY = "If you have looked and the files are right, pass --trust-names."
_LATTICE_MM = 4.0
_LARGEST_BRAIN_MM3 = 2.3e6
_LEAST_SAMPLES = 1000
_LEAST_REGION_MM3 = 400.0
_LEAST_REGION_VOXELS = 12
_DEPTH_NAMES = ("cavity", "oedema", "non-enhancing core", "enhancing tumour")


def check_scans(
    image: NDArray[np.float32], brain: NDArray[np.bool_], spacing_mm: Sequence[float], paths: Mapping[str, str]
) -> None:
    """Refuse a skull or misnamed sequences. `paths` gives each channel's modality and file. No label is involved."""
    lattice = _lattice(spacing_mm)
    coarse, inside = np.ascontiguousarray(image[:, *lattice]), np.ascontiguousarray(brain[lattice])
    if has_skull(coarse, inside, [size * span.step for size, span in zip(spacing_mm, lattice, strict=True)]):
        raise InputError(
            f"{next(iter(paths.values()))} shows bone or air around the brain, so the skull is still on. "
            f"{SKULL_REMEDY} {_LAST_REMEDY}"
        )
    samples = _interior(dict(zip(paths, coarse, strict=True)), inside)
    if samples and (finding := _misnamed(samples)):
        first, second, evidence = finding
        raise InputError(
            f"{first} ({paths[first]}) and {second} ({paths[second]}) {evidence}. "
            f"Rename the files, or correct the order in --channels. {_LAST_REMEDY}"
        )


def has_skull(image: NDArray[Any], foreground: NDArray[np.bool_], spacing_mm: Sequence[float]) -> bool:
    """Whether bone or air, which are dark in all of the (C, I, J, K) sequences, form a layer under the surface.

    A faint layer is evidence enough in something too large to be a brain.
    """
    lattice = _lattice(spacing_mm)
    inside = foreground[lattice]
    if np.count_nonzero(inside) < _LEAST_SAMPLES:
        return False
    dark = []
    for channel in image:
        values = channel[lattice]
        low, high = _percentiles(values[inside], 0.5, 90)
        dark.append((values < 0.75 * min(low, 0) + 0.25 * high) | ~inside)
    head = _enclosed(inside)
    cells = np.count_nonzero(head)
    oversized = cells * np.prod([span.step for span in lattice]) * np.prod(spacing_mm) > _LARGEST_BRAIN_MM3
    head = _eroded(head)  # the surface itself is dark in any scan, from partial volume
    for _ in range(4):
        outer, head = head, _eroded(head)
        layer = outer & ~head
        shades = np.array([sequence[layer] for sequence in dark])
        if shades.shape[1] < 0.05 * cells:
            break
        if (len(dark) > 1 and shades.all(axis=0).mean() > 0.35) or (
            oversized and np.median(shades.mean(axis=1)) > 0.13
        ):
            return True
    return False


def check_label_extent(values: NDArray[Any], brain: NDArray[np.bool_], path: str) -> None:
    if np.count_nonzero(values) > 0.8 * np.count_nonzero(brain):
        raise InputError(
            f"{path} labels the whole brain, so it fits no label scheme. "
            f"Supply a tumour mask in which healthy tissue is 0. {_LAST_REMEDY}"
        )


def check_label_place(depth: NDArray[np.uint8], brain: NDArray[np.bool_], tumour_voxels: int, path: str) -> None:
    """`depth` and `brain` may be cropped. `tumour_voxels` counts the whole label."""
    outside = tumour_voxels - np.count_nonzero(np.logical_and(depth, brain))
    if outside > 0.5 * tumour_voxels:
        raise InputError(
            f"{path} puts {outside / tumour_voxels:.0%} of the tumour outside the brain. "
            f"Check that it belongs to these scans, and is not flipped. {_LAST_REMEDY}"
        )


def check_nesting(depth: NDArray[np.uint8], spacing_mm: Sequence[float], scheme: str, path: str) -> None:
    """Oedema surrounds the core. Refuse labels in which the core surrounds the oedema instead."""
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
        raise _contradiction(path, scheme, f"its oedema lies inside its {_DEPTH_NAMES[outermost]}")


def check_enhancement(
    values: NDArray[np.uint8],
    image: Samples,
    brain: NDArray[np.bool_],
    spacing_mm: Sequence[float],
    scheme: str,
    path: str,
) -> None:
    """Enhancing tumour is the brightest label on T1CE, and a cavity never is. `values` are as `scheme` stores them."""
    if "t1ce" not in image:
        return
    labelled = np.flatnonzero(values != 0)
    labels = values.ravel()[labelled]
    present = _sizeable(labels, spacing_mm)
    lattice = _lattice(spacing_mm)

    def medians(volume: NDArray[Any]) -> dict[int, float]:
        """Each label's median, in units of the brain's interquartile range."""
        samples = volume[lattice][brain[lattice]]
        spread = float(np.ptp(_percentiles(samples, 25, 75))) if samples.size else 0.0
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
            raise _contradiction(path, scheme, evidence)


def _contradiction(path: str, scheme: str, evidence: str) -> InputError:
    return InputError(
        f"{path} contradicts the anatomy: read as {scheme}, {evidence}. Its labels seem permuted. "
        f"Name their real scheme with --labels SCHEME, or get the official files. {_LAST_REMEDY}"
    )


def _misnamed(samples: Samples) -> tuple[str, str, str] | None:
    """Two modalities that cannot both be what they are called, and the evidence."""
    if {"t1", "t1ce"} <= samples.keys():
        t1, t1ce = samples["t1"], samples["t1ce"]
        # Vessels and tumour that take up contrast give T1CE a long bright tail, in places that are unremarkable on T1.
        if _bright_alone(t1, t1ce, 99, 60) - _bright_alone(t1ce, t1, 99, 60) > 0.15 and _tail(t1) > 1.35 * _tail(t1ce):
            return "t1", "t1ce", "seem to be swapped: the contrast enhancement is in the one called t1"
    weighted = next((modality for modality in ("t1", "t1ce") if modality in samples), None)
    if {"flair", "t2"} <= samples.keys():
        flair, t2 = samples["flair"], samples["t2"]
        # Fluid is bright on T2, and dark on FLAIR and on T1.
        fluid = _bright_alone(flair, t2, 90, 25) - _bright_alone(t2, flair, 90, 25)
        confirmed = (
            _correlation(t2, samples[weighted]) > _correlation(flair, samples[weighted]) + 0.1
            if weighted
            else fluid > 0.25
        )
        if fluid > 0.08 and confirmed:
            return "flair", "t2", "seem to be swapped: the fluid is bright in the one called flair"
    if len(samples) == 4:
        # T1 and T1CE look alike, and unlike T2. When every name is one place off, that pair is found elsewhere.
        for (first, second), third in ((("flair", "t1"), "t1ce"), (("t1ce", "t2"), "flair")):
            opposed = max(_correlation(samples[name], samples[third]) for name in (first, second)) < -0.15
            if opposed and _correlation(samples[first], samples[second]) > 0.35:
                return first, second, f"seem to be the two T1 sequences, and the one called {third} seems to be T2"
    return None


def _bright_alone(one: NDArray[Any], other: NDArray[Any], above: float, below: float) -> float:
    """Of the voxels over the percentile `above` in `one`, the share under the percentile `below` in `other`."""
    bright = one > _percentiles(one, above)[0]
    return float(np.mean(other[bright] < _percentiles(other, below)[0])) if bright.any() else 0.0


def _tail(values: NDArray[Any]) -> float:
    """How far the brightest voxels stand out from normal bright tissue."""
    middle, bright, brightest = _percentiles(values, 60, 85, 99.7)
    return float((brightest - bright) / (bright - middle)) if bright > middle else float("nan")


def _correlation(one: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _interior(image: Samples, brain: NDArray[np.bool_]) -> Samples:
    """Voxels that every sequence covers, away from the surface, where stripping leaves bright fat behind."""
    inside = _eroded(brain) & np.all([values != 0 for values in image.values()], axis=0)
    if np.count_nonzero(inside) < _LEAST_SAMPLES:
        return {}
    return {modality: values[inside] for modality, values in image.items()}


def _percentiles(values: NDArray[Any], *percents: float) -> list[float]:
    """By nearest rank. On samples this small, a vectorised sort is several times quicker than np.percentile."""
    ordered = np.sort(values)
    return [float(ordered[round(percent / 100 * (len(ordered) - 1))]) for percent in percents]


def _sizeable(labels: NDArray[np.uint8], spacing_mm: Sequence[float]) -> list[int]:
    """The non-zero labels with enough voxels to judge."""
    least = max(_LEAST_REGION_MM3 / float(np.prod(spacing_mm)), _LEAST_REGION_VOXELS)
    return [label for label in range(1, 5) if np.count_nonzero(labels == label) >= least]


def _lattice(spacing_mm: Sequence[float]) -> tuple[slice, ...]:
    return tuple(slice(None, None, max(round(_LATTICE_MM / size), 1)) for size in spacing_mm)


def _eroded(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    eroded = mask.copy()
    for axis in range(3):
        source, target = mask.swapaxes(0, axis), eroded.swapaxes(0, axis)
        target[1:-1] &= source[:-2] & source[2:]
        target[0] = target[-1] = False
    return eroded


def _enclosed(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The voxels that have some of `mask` on both sides, along every axis."""
    enclosed = np.ones_like(mask)
    for axis in range(3):
        enclosed &= np.logical_or.accumulate(mask, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return enclosed
