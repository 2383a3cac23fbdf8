"""Whether sequences on one grid show the same anatomy in the same place.

Two sequences of one head have their edges in the same directions, whatever their contrast. With n the unit gradient,
the agreement of sequences a and b is the mean of (n_a · n_b)² over points inside the brain, less what it is when the
points are paired at random. Each sequence is moved rigidly, and mirrored, to see whether it then agrees far better
with the others. The brain's outline is not used, since one mask is often applied to every sequence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy.findings import Finding
from omtseg.data.anatomy.lattice import LEAST_SAMPLES, Lattice, Values

AXES = ("left to right", "front to back", "top to bottom")
_REMEDY = "Correct its header, or replace it if it does not belong to this case."
_POINTS = 3000
_MOST_MOVES = 8
_LEAST_OFFSET_MM = 3.0
_LEAST_TURN_DEGREES = 2.5
_LEAST_GAIN = 1.45
_LEAST_GAIN_OF_OTHERS = 2.0  # the edges of an unknown contrast may lie a little beside those of the anatomy
_CLEAR_GAIN = 3.0
_CHANCE_AGREEMENT = 0.045  # what two patients in one atlas space can reach
_FAIR_AGREEMENT = 0.07  # and what they can reach after a search
_SURE_AGREEMENT = 0.12  # more than a brain has with its own mirror image

Poses = NDArray[np.float64]  # (..., 4, 4): from the other sequences' millimetres to those of the moved one


@dataclass(frozen=True)
class Fit:
    """The best pose that was found for one sequence."""

    name: str
    before: float  # its agreement with the other sequences as it lies
    after: float  # and in that pose
    offset_mm: float  # the root mean square of how far the pose moves the brain
    turn_degrees: float
    mirrored_axis: int | None


def check_alignment(lattice: Lattice) -> Iterator[Finding]:
    """The structural sequences are compared among themselves, and any other is then compared with all the rest."""
    structural = lattice.structural
    fits = fit_poses(structural, structural.names)
    if misplaced := [fit for fit in fits if _is_misplaced(fit, _LEAST_GAIN)]:
        yield _misplacement(structural, misplaced)
    elif fits and (worst := min(fits, key=lambda fit: fit.before)).before <= _CHANCE_AGREEMENT:
        yield _finding(structural, worst.name, "they share few edges", clear=False)
    else:
        fits = fit_poses(lattice, [name for name in lattice.names if name not in structural.names])
        if misplaced := [fit for fit in fits if _is_misplaced(fit, _LEAST_GAIN_OF_OTHERS)]:
            yield _misplacement(lattice, misplaced)


def _is_misplaced(fit: Fit, least_gain: float) -> bool:
    far = fit.offset_mm > _LEAST_OFFSET_MM or fit.turn_degrees > _LEAST_TURN_DEGREES
    return far and fit.after > max(least_gain * fit.before, _FAIR_AGREEMENT)


def _misplacement(lattice: Lattice, fits: Sequence[Fit]) -> Finding:
    fit = max(fits, key=lambda fit: fit.after - fit.before)
    if fit.mirrored_axis is not None:
        cause = f"it is mirrored {AXES[fit.mirrored_axis]}"
    elif fit.turn_degrees > _LEAST_TURN_DEGREES:
        cause = f"it is rotated by about {fit.turn_degrees:.0f}° and lies {fit.offset_mm:.0f} mm off"
    else:
        cause = f"it lies about {fit.offset_mm:.0f} mm off"
    clear = fit.mirrored_axis is not None and fit.after > max(_CLEAR_GAIN * fit.before, _SURE_AGREEMENT)
    return _finding(lattice, fit.name, cause, clear=clear)


def _finding(lattice: Lattice, name: str, cause: str, *, clear: bool) -> Finding:
    others = [other for other in lattice.names if other != name]
    partner = others[0] if len(others) == 1 else "the other sequences"
    about = lattice.names if len(others) == 1 else (name,)
    cure: Literal["registration"] | None = None if clear else "registration"  # no motion undoes a mirror
    return Finding(f"{name} does not align with {partner}: {cause}", _REMEDY, about, clear, cure)


def fit_poses(lattice: Lattice, names: Sequence[str]) -> list[Fit]:
    """One fit for each named sequence, with the others held still. There is none where too little can be compared."""
    if not names or len(lattice.names) < 2 or len(lattice.samples) < LEAST_SAMPLES:
        return []
    every = max(len(lattice.samples) // _POINTS, 1)
    edges = np.array([_unit_gradients(lattice, channel, lattice.samples[::every]) for channel in lattice.image])
    positions_mm = lattice.positions_mm[:, ::every]
    return [
        _Search(lattice, channel, positions_mm, np.delete(edges, channel, axis=0)).fit()
        for channel in map(lattice.names.index, names)
    ]


def _unit_gradients(lattice: Lattice, channel: Values, indices: NDArray[np.intp]) -> Values:
    """(3, ...) at flat `indices`. Zero where the sequence has no gradient or does not reach."""
    differences = [
        (channel.take(indices + stride, mode="clip") - channel.take(indices - stride, mode="clip")) / np.float32(mm)
        for stride, mm in zip(lattice.strides, lattice.cell_mm, strict=True)
    ]
    gradients = np.array(differences)
    with np.errstate(all="ignore"):
        gradients /= np.abs(gradients).max(axis=0)  # so that squares of any intensity stay in range
        gradients /= np.sqrt(np.square(gradients).sum(axis=0))
    gradients[np.isnan(gradients)] = 0
    return gradients


class _Search:
    """Hill climbing over the poses of one sequence."""

    def __init__(self, lattice: Lattice, channel: int, positions_mm: Values, other_edges: Values) -> None:
        self.lattice, self.channel = lattice, channel
        self.points = np.vstack([positions_mm, np.ones_like(positions_mm[:1])])
        self.centre_mm = positions_mm.mean(axis=1, dtype=float)
        # The mean of (n · m)² over the others' edges m is the quadratic form nᵀ T n. Centring T subtracts chance.
        tensors = np.einsum("cin,cjn->ijn", other_edges, other_edges) / len(other_edges)
        self.tensors = tensors - tensors.mean(axis=2, keepdims=True)
        self.shifts = np.array([_shift(axis * n * lattice.cell_mm) for axis in np.eye(3) for n in (-3, -1, 1, 3)])
        one_cell = float(lattice.cell_mm.mean() / np.sqrt(positions_mm.var(axis=1).sum()))  # in radians
        self.turns = np.array(
            [self._centred(_turn(axis, n * one_cell)) for axis in range(3) for n in (-4, -1.5, 1.5, 4)]
        )

    def fit(self) -> Fit:
        (before,) = self._agreements(np.eye(4)[None])
        # A sequence that took its outline along has told us where it went.
        outline = _shift(self._outline_offset_mm())
        starts = [np.eye(4), outline]
        pose, after = self._climb(np.array(starts), np.concatenate([self.shifts, self.turns]))
        mirrored_axis = None
        if after < _SURE_AGREEMENT:
            for axis in range(3):
                mirror = self._centred(np.diag(1 - 2 * np.eye(4)[axis]))
                along = self.shifts[4 * axis : 4 * axis + 4]
                starts = [mirror, outline @ mirror, *(along @ along @ mirror)]
                mirrored, agreement = self._climb(np.array(starts), along)
                if agreement > after:
                    pose, after, mirrored_axis = mirrored, agreement, axis
        offset_mm = np.sqrt(np.square((pose - np.eye(4)) @ self.points).sum(axis=0).mean())
        turn_degrees = np.degrees(np.arccos(np.clip((np.trace(pose) - 2) / 2, -1, 1)))
        name = self.lattice.names[self.channel]
        return Fit(name, float(before), after, float(offset_mm), float(turn_degrees), mirrored_axis)

    def _climb(self, starts: Poses, moves: Poses) -> tuple[Poses, float]:
        agreements = self._agreements(starts)
        pose, best = starts[agreements.argmax()], float(agreements.max())
        for _ in range(_MOST_MOVES):
            agreements = self._agreements(pose @ moves)
            if agreements.max() <= best:
                break
            pose, best = pose @ moves[agreements.argmax()], float(agreements.max())
        return pose, best

    def _agreements(self, poses: Poses) -> Values:
        lattice = self.lattice
        cells = np.rint((poses[:, :3] / lattice.cell_mm[:, None]).astype(np.float32) @ self.points)
        indices = (lattice.strides.astype(np.float32) @ cells).astype(np.intp)
        edges = _unit_gradients(lattice, lattice.image[self.channel], indices).swapaxes(0, 1)
        edges = poses[:, :3, :3].mT.astype(np.float32) @ edges
        along = np.einsum("ijn,pjn->pin", self.tensors, edges)
        return np.asarray(np.einsum("pin,pin->p", along, edges) / self.points.shape[1])

    def _outline_offset_mm(self) -> NDArray[np.float64]:
        """From the centroid of what the others cover to the centroid of what this sequence covers."""
        centroids_mm = self.lattice.centroids_mm
        return np.asarray(centroids_mm[self.channel] - np.delete(centroids_mm, self.channel, axis=0).mean(axis=0))

    def _centred(self, pose: Poses) -> Poses:
        return np.asarray(_shift(self.centre_mm) @ pose @ _shift(-self.centre_mm))


def _shift(offset_mm: NDArray[np.float64]) -> Poses:
    pose = np.eye(4)
    pose[:3, 3] = offset_mm
    return pose


def _turn(axis: int, radians: float) -> Poses:
    pose, plane = np.eye(4), [other for other in range(3) if other != axis]
    pose[np.ix_(plane, plane)] = [[np.cos(radians), -np.sin(radians)], [np.sin(radians), np.cos(radians)]]
    return pose
