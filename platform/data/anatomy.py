"""Checks that judge files by what they show: a skull, sequences under each other's names, permuted labels.

Each refuses only on clear evidence, and works on a lattice of about 4 mm, so it costs a few milliseconds. All are
blind to the scale of intensities. `benchmarks/anatomy.py` measures their false alarms and catch rates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.errors import InputError

Samples = Mapping[str, NDArray[Any]]

SKULL_REMEDY = "The scans need registration to one grid and skull stripping first (see docs/data.md)."
_LAST_REMEDY = "If you have looked and the files are right, pass --trust-names."
_LATTICE_MM = 4.0
_LARGEST_BRAIN_MM3 = 2.3e6
_LEAST_SAMPLES = 1000
_LEAST_REGION_MM3 = 400.0
_LEAST_REGION_VOXELS = 12
_DEPTH_NAMES = ("background", "oedema", "necrosis", "enhancing tumour")


def check_scans(
    image: NDArray[np.float32], brain: NDArray[np.bool_], spacing_mm: Sequence[float], paths: Mapping[str, str]
) -> None:
    """Refuse a skull or misnamed sequences. `paths` gives each channel's modality and file. No label is involved."""
    if has_skull(image, brain, spacing_mm):
        raise InputError(
            f"{next(iter(paths.values()))} shows bone or air around the brain, so the skull is still on. "
            f"{SKULL_REMEDY} {_LAST_REMEDY}"
        )
    samples = _interior(dict(zip(paths, image, strict=True)), brain, spacing_mm)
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
        values = channel[lattice].astype(np.float64)
        low, high = np.percentile(values[inside], [0.5, 90])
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
    depth: NDArray[np.uint8],
    image: Samples,
    brain: NDArray[np.bool_],
    spacing_mm: Sequence[float],
    scheme: str,
    path: str,
) -> None:
    """Enhancing tumour is the brightest part on T1CE. Refuse labels in which it is clearly not."""
    present = _sizeable(depth, spacing_mm)
    if "t1ce" not in image or 3 not in present:
        return
    lattice = _lattice(spacing_mm)
    tumour = np.flatnonzero(depth != 0)
    levels = depth.ravel()[tumour]

    def medians(volume: NDArray[Any]) -> dict[int, float]:
        """Each label's median, in units of the brain's interquartile range."""
        samples = volume[lattice][brain[lattice]]
        spread = float(np.ptp(np.percentile(samples, [25, 75]))) if samples.size else 0.0
        values = volume.ravel()[tumour]
        return {level: float(np.median(values[levels == level])) / spread if spread else 0.0 for level in present}

    after = medians(image["t1ce"])
    for level, margin in ((2, 0.3), (1, 0.6)):
        if level in present and after[level] > after[3] + margin:
            # Blood is bright on T1CE too, but it was so before the contrast agent.
            before = medians(image["t1"]) if "t1" in image else dict.fromkeys(present, 0.0)
            if after[level] - before[level] > after[3] - before[3]:
                raise _contradiction(
                    path, scheme, f"its enhancing tumour is darker on T1CE than its {_DEPTH_NAMES[level]}"
                )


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
    """Of the voxels over the percentile `above` in one sequence, the share under the percentile `below` in the other."""
    bright = one > np.percentile(one, above)
    return float(np.mean(other[bright] < np.percentile(other, below))) if bright.any() else 0.0


def _tail(values: NDArray[Any]) -> float:
    """How far the brightest voxels stand out from normal bright tissue."""
    middle, bright, brightest = np.percentile(values, [60, 85, 99.7]).tolist()
    return float((brightest - bright) / (bright - middle)) if bright > middle else float("nan")


def _correlation(one: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _interior(image: Samples, brain: NDArray[np.bool_], spacing_mm: Sequence[float]) -> Samples:
    """Voxels that every sequence covers, away from the surface, where stripping leaves bright fat behind."""
    lattice = _lattice(spacing_mm)
    coarse = {modality: channel[lattice] for modality, channel in image.items()}
    inside = _eroded(brain[lattice]) & np.all([values != 0 for values in coarse.values()], axis=0)
    if np.count_nonzero(inside) < _LEAST_SAMPLES:
        return {}
    return {modality: values[inside].astype(np.float64) for modality, values in coarse.items()}


def _sizeable(depth: NDArray[np.uint8], spacing_mm: Sequence[float]) -> list[int]:
    """The depths with enough voxels to judge."""
    least = max(_LEAST_REGION_MM3 / float(np.prod(spacing_mm)), _LEAST_REGION_VOXELS)
    return [level for level in (1, 2, 3) if np.count_nonzero(depth == level) >= least]


def _lattice(spacing_mm: Sequence[float]) -> tuple[slice, ...]:
    return tuple(slice(None, None, max(round(_LATTICE_MM / size), 1)) for size in spacing_mm)


def _eroded(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded, eroded = np.pad(mask, 1), mask.copy()
    for axis in range(3):
        for shifted in (slice(None, -2), slice(2, None)):
            eroded &= padded[tuple(shifted if other == axis else slice(1, -1) for other in range(3))]
    return eroded


def _enclosed(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The voxels that have some of `mask` on both sides, along every axis."""
    enclosed = np.ones_like(mask)
    for axis in range(3):
        enclosed &= np.logical_or.accumulate(mask, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return enclosed
