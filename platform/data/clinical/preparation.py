"""Bring raw scans to where BraTS's are: registered, on one grid of about 1 mm, and stripped of all but the brain.

The grid has the axes of the reference scan, which the radiographer laid along the head. No atlas is involved.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from omtseg.data import anatomy
from omtseg.data.anatomy.lattice import structural_channels
from omtseg.data.clinical import cache
from omtseg.data.clinical.brain import find_brain, solid
from omtseg.data.clinical.raw_scan import RawScan
from omtseg.data.clinical.registration import Registration, distance_mm
from omtseg.data.clinical.volume import Affine, Volume, mapped
from omtseg.data.extra import require_clinical
from omtseg.data.images import placing
from omtseg.data.images.frame import Grid, ResampledFrame
from omtseg.data.images.sequence import MARGIN_VOXELS
from omtseg.data.mask_grid import REFERENCES, reference_sequence
from omtseg.errors import InputError
from omtseg.metrics.boxes import bounding_box
from omtseg.storage.keys import key_of

_VERSION = 1  # of the cache. Raise it when registration or finding the brain changes
_ANCHORS = ("t1", "t1ce", "flair", "t2")  # in the order in which deepbet does best
_STILL_MM = 0.5  # a smaller motion is within the error of finding it, and would only blur the scan
_THIN_MM = 2.5
_LONGEST_MM = 500
_PLAUSIBLE_BRAIN_ML = (800, 2100)
_MOST_UNSURE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Preparation:
    """What was done to a case's scans."""

    reference: str  # the sequence on whose grid the mask lies
    grids: dict[str, Grid]  # of each sequence's file
    poses: dict[str, Affine]  # from each sequence's millimetres to the reference's
    moved_mm: dict[str, float]  # how far that moves the brain, as a root mean square
    brain_found_in: str | None  # None where the scans came stripped or with a mask
    review_reasons: tuple[str, ...]

    def __str__(self) -> str:
        steps = [f"brain found in {self.brain_found_in}"] if self.brain_found_in else []
        steps += [f"{name} moved {mm:.1f} mm" for name, mm in self.moved_mm.items() if mm]
        return "; ".join([*steps, f"mask on the grid of {self.reference}"])

    def placements(self, grid: Grid) -> list[Affine]:
        """The ways from a mask's RAS indices to the reference's mm: one for each scan that it may be drawn on."""
        ways: list[Affine] = []
        for name, affine in _drawn_on(grid, self.grids).items():
            if not any(np.allclose(self.poses[name] @ affine, way) for way in ways):
                ways.append(self.poses[name] @ affine)
        return ways


@dataclass(frozen=True, eq=False)
class Prepared:
    image: NDArray[np.float32]  # (C, I, J, K)
    brain: NDArray[np.bool_]
    frame: ResampledFrame
    preparation: Preparation


def prepare(
    scans: Mapping[str, RawScan], own_brain: tuple[NDArray[np.bool_], Grid] | None, working_mm: float
) -> Prepared:
    """`own_brain` is the user's mask, in RAS order on the grid of one of the scans."""
    reference = reference_sequence(scans)
    grids = {name: scan.grid for name, scan in scans.items()}
    stripped = {} if own_brain else _given_outlines(scans)
    anchor, given = _anchor(scans, stripped), None
    if own_brain:
        drawn_on = _drawn_on(own_brain[1], grids)
        anchor = anchor if anchor in drawn_on else next(iter(drawn_on))
        given = Volume(own_brain[0], drawn_on[anchor])
    lattice = ResampledFrame(grids[reference], (slice(0, 1),) * 3, sides_mm=_sides_mm(scans, reference, working_mm))
    contents = {name: [scan.volume.digest(), scan.covered is None] for name, scan in scans.items()}
    key = key_of(_VERSION, list(contents.items()), anchor, given and given.digest(), lattice.affine.round(4).tolist())
    found = cache.read(key)
    if found is None:
        outlines = {anchor: given} if given else stripped
        found = _register_and_outline(scans, anchor, outlines, reference, lattice)
        cache.write(key, found)

    frame = _boxed(lattice, found["start"], found["brain"].shape)
    brain = Volume(found["brain"], frame.affine)
    poses = dict(zip(scans, found["poses"], strict=True))
    points_mm = _spread_points_mm(brain)
    is_found = not (given or stripped)
    preparation = Preparation(
        reference=reference,
        grids=grids,
        poses=poses,
        moved_mm={name: distance_mm(np.linalg.inv(pose), np.eye(4), points_mm) for name, pose in poses.items()},
        brain_found_in=anchor if is_found else None,
        review_reasons=_review_brain(brain, float(found["unsure_share"]), anchor) if is_found else (),
    )
    image = np.empty((len(scans), *frame.shape), np.float32)
    for channel, (name, scan) in zip(image, scans.items(), strict=True):
        channel[...] = scan.within(brain, poses[name])
    return Prepared(image, brain.voxels, frame, preparation)


def _register_and_outline(
    scans: Mapping[str, RawScan], anchor: str, given: Mapping[str, Volume], reference: str, lattice: ResampledFrame
) -> cache.Arrays:
    """The slow part. Unless `given`, the brain is outlined in the anchor, to which the others are then registered."""
    outline = given.get(anchor) or _found_brain(scans[anchor])
    to_anchor = dict.fromkeys(scans, np.eye(4))
    if len(scans) > 1:
        registration = Registration(scans[anchor].volume, scans[anchor].covered, outline)
        to_anchor |= {
            name: registration.pose_of(scan.volume, scan.covered) for name, scan in scans.items() if name != anchor
        }
    points_mm = _spread_points_mm(outline.moved(np.linalg.inv(to_anchor[reference])))
    poses = {}
    for name, pose in to_anchor.items():
        pose = np.linalg.solve(to_anchor[reference], pose)
        poses[name] = pose if distance_mm(np.linalg.inv(pose), np.eye(4), points_mm) > _STILL_MM else np.eye(4)

    outlines = {name: volume.moved(poses[name]) for name, volume in (given or {anchor: outline}).items()}
    wide = _around(list(outlines.values()), lattice)
    shares = np.zeros(wide.shape, np.float32)
    for volume in outlines.values():
        shares += volume.resampled(wide.affine, wide.shape)
    if len(outlines) > 1:  # the brain is what half of those that see a place call so
        shares /= np.maximum(
            sum(scans[name].field_of_view(poses[name], wide.affine, wide.shape) for name in outlines), 1
        )
    brain = np.asarray(shares >= 0.5) if given else solid(np.asarray(shares > 0.5))
    box = bounding_box(brain, False, margin=MARGIN_VOXELS)
    if box is None:
        raise InputError(
            f"the brain in {scans[anchor].grid.path} lies in no other scan. Check that they are of one head."
        )
    return {
        "poses": np.array(list(poses.values())),
        "start": np.array([at.start + span.start for at, span in zip(wide.box, box, strict=True)]),
        "brain": np.ascontiguousarray(brain[box]),
        "unsure_share": np.array(np.count_nonzero((shares > 0.1) & (shares < 0.9)) / np.count_nonzero(brain)),
    }


def _found_brain(scan: RawScan) -> Volume:
    require_clinical("deepbet", f"{scan.grid.path} has the skull on. Finding the brain")
    if (brain := find_brain(scan.volume)) is None:
        raise InputError(f"no brain was found in {scan.grid.path}. Check that it shows a head. {anatomy.SKULL_REMEDY}")
    return brain


def _review_brain(brain: Volume, unsure_share: float, anchor: str) -> tuple[str, ...]:
    brain_ml = np.count_nonzero(brain.voxels) * brain.voxel_ml
    if not _PLAUSIBLE_BRAIN_ML[0] <= brain_ml <= _PLAUSIBLE_BRAIN_ML[1]:
        return (f"the brain that was found in {anchor} is implausible: it measures {brain_ml:,.0f} mL",)
    if unsure_share > _MOST_UNSURE_SHARE:
        return (f"the brain that was found in {anchor} is implausible: much of its outline is in doubt",)
    return ()


def _in_order(scans: Mapping[str, object], preferred: tuple[str, ...]) -> list[str]:
    return sorted(scans, key=lambda name: preferred.index(name) if name in preferred else len(preferred))


def _given_outlines(scans: Mapping[str, RawScan]) -> dict[str, Volume]:
    """The brains of the scans that came stripped. Beside a head, a slab or a computed map only seems so."""
    names = list(scans)
    structural = {names[channel]: scans[names[channel]] for channel in structural_channels(names)}
    has_head = any(scan.covered is None for scan in structural.values())
    return {name: scan.covered for name, scan in structural.items() if scan.covered and not (has_head and scan.is_slab)}


def _anchor(scans: Mapping[str, RawScan], stripped: Collection[str]) -> str:
    """The scan that gives the brain: one that is stripped already, shows all of it, and is a T1 with thin slices."""

    def rank(name: str) -> tuple[bool, bool, bool, bool]:
        is_t1, is_thick = name in ("t1", "t1ce"), max(scans[name].grid.spacing_mm) > _THIN_MM
        return name not in stripped, scans[name].is_slab, not is_t1, is_t1 and is_thick

    return min(_in_order(scans, _ANCHORS), key=rank)


def _sides_mm(scans: Mapping[str, RawScan], reference: str, working_mm: float) -> tuple[float, float, float]:
    """No finer than any scan is, and the reference's own where those are near, since it is then not interpolated."""
    side = max(working_mm, min(min(scan.grid.spacing_mm) for scan in scans.values()))
    right, anterior, superior = (mm if 0.95 <= mm / side <= 1.25 else side for mm in scans[reference].grid.spacing_mm)
    return right, anterior, superior


def _around(outlines: list[Volume], lattice: ResampledFrame) -> ResampledFrame:
    """A frame that holds every outline, with a margin."""
    extents = [outline.cropped(outline.voxels >= 0.5).extent_in(lattice.affine) for outline in outlines]
    start = np.min([first for first, _ in extents], axis=0) - MARGIN_VOXELS
    shape = np.max([first + shape for first, shape in extents], axis=0) + MARGIN_VOXELS - start
    if (length_mm := max(shape * lattice.sides_mm)) > _LONGEST_MM:
        raise InputError(
            f"the brain beside {lattice.grid.path} would be {length_mm:,.0f} mm long, so a voxel size seems wrong. "
            "Correct it in the headers, or convert the scans again from their source."
        )
    return _boxed(lattice, start, shape)


def _boxed(lattice: ResampledFrame, start: NDArray[np.int64], shape: Iterable[int]) -> ResampledFrame:
    return replace(lattice, box=tuple(slice(int(at), int(at + size)) for at, size in zip(start, shape, strict=True)))


def _spread_points_mm(brain: Volume) -> NDArray[np.float64]:
    steps = np.maximum(np.rint(8 / brain.spacing_mm), 1).astype(int)
    indices = np.argwhere(brain.voxels[*(slice(None, None, step) for step in steps)] >= 0.5) * steps
    return mapped(brain.affine, indices.T if len(indices) else np.zeros((3, 1)))


def _drawn_on(grid: Grid, scans: Mapping[str, Grid]) -> dict[str, Affine]:
    """The scans whose lattice a mask shares, the reference first, each with the mask's affine in that scan's mm."""
    affines, refusals = {}, []
    for name in _in_order(scans, REFERENCES):
        scan = scans[name]
        if placing.lacks_affine(grid, beside=scan):
            affines[name] = scan.affine @ _reordering(grid, scan)
            continue
        try:
            affines[name] = scan.window(placing.first_voxel(grid, scan), grid.shape).affine
        except InputError as error:
            refusals.append(error)
    if not affines:
        raise InputError(f"{refusals[0]} The grid of any one of the scans will do.")
    return affines


def _reordering(bare: Grid, scan: Grid) -> Affine:
    """From the RAS indices of an array without an affine to those of the scan whose order of voxels it has."""
    to_stored = (orientations.inv_ornt_aff(grid.orientation, grid.stored_shape) for grid in (scan, bare))
    return np.linalg.solve(*to_stored)
