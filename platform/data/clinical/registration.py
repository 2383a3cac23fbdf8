"""Rigid registration of two scans of one head, by mutual information.

With f the fixed scan's intensity at a point x and m the moving scan's at T(x), the mutual information is the mean of
L(f, m) = log p(f, m) / p(f) p(m), where p is their smoothed joint histogram. A small motion θ changes each point's term
by s · θ, where s = ∂L/∂m · ∂m/∂θ. The step θ = (Σ s sᵀ)⁻¹ Σ s is Newton's, with the Hessian taken from the gradients as
for any likelihood. It needs about a tenth of the evaluations of gradient descent.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.data.clinical.volume import Affine, Points, Volume, mapped, shift

_BINS = 32
_MOST_STEPS = 20
_STARTS_FOLLOWED = 3
_START_HEIGHTS_MM = (-45, -30, -15, 0, 15, 30, 45)  # a field of view may hold more or less of the neck
_START_PITCHES = (-0.3, 0.0, 0.3)  # radians; a head nods far more than it turns
_LEAST_POINTS = 200
_TREND_MM = 30
_NEAR_MM = 3
_MARGIN_MM = 16  # around the brain. The skull has sharp edges and moves with it; the jaw and the neck do not


@dataclass(frozen=True)
class _Level:
    side_mm: float  # of the blocks that are averaged
    blur_mm: float
    points: int
    tolerance_mm: float


_LEVELS = (_Level(4, 4, 3000, 0.3), _Level(2, 2, 8000, 0.1), _Level(1.5, 1, 30_000, 0.03))


@dataclass(frozen=True, eq=False)
class _Smoothed:
    bins: Volume  # intensities from 0 to _BINS − 1
    covered: NDArray[np.bool_] | None

    @classmethod
    def of(cls, scan: Volume, covered: Volume | None, level: _Level) -> "_Smoothed":
        coarse = scan.coarser(level.side_mm)
        # Thick slices are blurred already.
        sigmas = np.sqrt(np.maximum((level.blur_mm / coarse.spacing_mm) ** 2 - 1 / 12, 0))
        values, inside = ndimage.gaussian_filter(coarse.voxels, sigmas, truncate=2.5), None
        if covered is not None:
            # The outline must not count: one mask is often applied to sequences that do not align.
            shares = covered.coarser(level.side_mm).voxels
            values /= np.maximum(ndimage.gaussian_filter(shares, sigmas, truncate=2.5), 1e-6)
            inside = shares > 0.5
            # Without the skull's edges, a bias field can outweigh the anatomy.
            sides = 2 * np.rint(_TREND_MM / 2 / coarse.spacing_mm).astype(int) + 1
            values -= ndimage.uniform_filter(coarse.voxels, sides) / ndimage.uniform_filter(shares, sides).clip(1e-3)
        tissue = values[::2, ::2, ::2] if inside is None or not inside.any() else values[inside][::8]
        low, high = np.percentile(tissue, (0.5, 99.5)).tolist()
        values = ((values - low) * ((_BINS - 1) / (high - low or 1.0))).clip(0, _BINS - 1)
        return cls(Volume(values, coarse.affine), inside)

    def at(self, indices: Points) -> NDArray[np.float32]:
        return np.asarray(ndimage.map_coordinates(self.bins.voxels, indices, order=1, mode="nearest"))

    def covers(self, indices: Points) -> NDArray[np.bool_]:
        inside = np.asarray(((indices >= 0) & (indices <= np.reshape(self.bins.voxels.shape, (3, 1)) - 1)).all(axis=0))
        if self.covered is not None:
            inside[inside] = self.covered[*np.rint(indices[:, inside]).astype(int)]
        return inside

    def centroid_mm(self) -> NDArray[np.float64]:
        head = self.bins.voxels > 0.15 * _BINS if self.covered is None else self.covered
        return mapped(self.bins.affine, np.argwhere(head).T).mean(axis=1) if head.any() else np.zeros(3)


class Registration:
    """To one fixed scan. `covered` is where a scan has values, if not everywhere; elsewhere it must be zero.

    Example:
        pose = Registration(t1, None, brain).pose_of(flair, None)
        aligned = flair.moved(pose)
    """

    def __init__(self, fixed: Volume, covered: Volume | None, brain: Volume) -> None:
        rng = np.random.default_rng(0)
        brain = brain.coarser(4)
        layers = 0 if covered else round(_MARGIN_MM / brain.spacing_mm.mean())
        near = np.pad(brain.voxels > 0.5 * brain.voxels.max(), layers)
        places = np.argwhere(ndimage.binary_dilation(near, iterations=layers) if layers else near) - layers
        self._samples: list[tuple[Points, NDArray[np.intp]]] = []
        for level in _LEVELS:
            # In the order of memory, and off any lattice, whose interpolation would favour whole steps.
            picked = places[np.sort(rng.integers(len(places), size=level.points))] + rng.random((level.points, 3)) - 0.5
            points_mm, smoothed = mapped(brain.affine, picked.T), _Smoothed.of(fixed, covered, level)
            points_mm = points_mm[:, smoothed.covers(smoothed.bins.indices(points_mm))]
            self._samples.append((points_mm, np.rint(smoothed.at(smoothed.bins.indices(points_mm))).astype(np.intp)))
            if level is _LEVELS[0]:
                self._centroid_mm = smoothed.centroid_mm()

    def pose_of(self, moving: Volume, covered: Volume | None) -> Affine:
        """The rigid motion from the millimetres of `moving` to those of the fixed scan."""
        poses: list[Affine] = []
        for level, (points_mm, bins) in zip(_LEVELS, self._samples, strict=True):
            match = _Match(points_mm, bins, _Smoothed.of(moving, covered, level))
            if level is _LEVELS[0]:
                starts = sorted(self._starts(match.moving.centroid_mm()), key=match.shared_information)
                poses = starts[-_STARTS_FOLLOWED:]
            # The headers are usually near the truth, so they get a second chance where there is more detail.
            if level is not _LEVELS[-1] and all(distance_mm(pose, np.eye(4), points_mm) > _NEAR_MM for pose in poses):
                poses.append(np.eye(4))
            poses = [max((match.climbed(pose, level.tolerance_mm) for pose in poses), key=match.shared_information)]
        return np.linalg.inv(poses[0])

    def _starts(self, centroid_mm: NDArray[np.float64]) -> list[Affine]:
        """Headers of different sessions may put the head anywhere."""
        return [
            shift(centroid_mm) @ motion(np.array([0, 0, height_mm, pitch, 0, 0])) @ shift(-self._centroid_mm)
            for height_mm, pitch in itertools.product(_START_HEIGHTS_MM, _START_PITCHES)
        ]


@dataclass(frozen=True, eq=False)
class _Match:
    """Poses here lead from the fixed scan's millimetres to the moving scan's."""

    points_mm: Points
    fixed_bins: NDArray[np.intp]
    moving: _Smoothed

    def shared_information(self, pose: Affine) -> float:
        """Points that the moving scan does not cover count as nothing, so a small overlap cannot win by chance."""
        part = self._covered(pose)
        return part._information(pose)[0] * len(part.fixed_bins) / len(self.fixed_bins) if part else 0.0

    def climbed(self, pose: Affine, tolerance_mm: float) -> Affine:
        for _ in range(_MOST_STEPS):
            if (part := self._covered(pose)) is None:
                break
            before, pose = pose, part._stepped(pose)
            if distance_mm(before, pose, self.points_mm[:, ::20]) < tolerance_mm:
                break
        return pose

    def _covered(self, pose: Affine) -> "_Match | None":
        inside = self.moving.covers(self._indices(pose))
        if np.count_nonzero(inside) < _LEAST_POINTS:
            return None
        return _Match(self.points_mm.compress(inside, axis=1), self.fixed_bins[inside], self.moving)

    def _indices(self, pose: Affine) -> Points:
        return mapped(np.linalg.solve(self.moving.bins.affine, pose), self.points_mm)

    def _stepped(self, pose: Affine) -> Affine:
        """One step, doubled or halved while that helps."""
        best, values, slopes = self._information(pose)
        indices, to_indices = self._indices(pose), np.linalg.solve(self.moving.bins.affine, pose)[:3, :3]
        nudge = 0.01  # of a voxel
        along_axes = np.array([self.moving.at(indices + nudge * axis[:, None]) - values for axis in np.eye(3)]) / nudge
        gradients = to_indices.T @ along_axes * slopes
        centre_mm = self.points_mm.mean(axis=1)
        scores = np.vstack([gradients, np.cross(self.points_mm - centre_mm[:, None], gradients, axis=0)])
        step = np.linalg.lstsq(scores @ scores.T, scores.sum(axis=1))[0]
        reached = pose
        for scales in ((2, 4, 8, 16), (1,), (0.25,)):
            for scale in scales:
                trial = pose @ shift(centre_mm) @ motion(scale * step) @ shift(-centre_mm)
                if (information := self._information(trial)[0]) <= best:
                    break
                reached, best = trial, information
            if reached is not pose:
                break
        return reached

    def _information(self, pose: Affine) -> tuple[float, NDArray[np.float32], NDArray[np.float64]]:
        """The mutual information, and each point's m and ∂L/∂m."""
        values = self.moving.at(self._indices(pose))
        lower = np.minimum(values.astype(np.intp), _BINS - 2)
        cells, upper_share = self.fixed_bins * _BINS + lower, values - lower
        counts = np.bincount(cells, 1 - upper_share, _BINS**2) + np.bincount(cells + 1, upper_share, _BINS**2)
        counts = counts.reshape(_BINS, _BINS) / len(values)
        joint = _WINDOW.T @ counts @ _WINDOW + 1e-7
        logs = np.log(joint / (joint.sum(axis=0) * joint.sum(axis=1, keepdims=True)))
        terms = (_WINDOW @ logs @ _WINDOW.T).ravel()
        return float((joint * logs).sum()), values, terms[cells + 1] - terms[cells]


# Spreads each bin of a histogram over its neighbours.
_WINDOW = ndimage.gaussian_filter1d(np.eye(_BINS), 0.7)


def motion(parameters: NDArray[np.float64]) -> Affine:
    """A turn about the origin by the rotation vector `parameters[3:]`, and then a shift by `parameters[:3]`."""
    pose, angle = shift(parameters[:3]), float(np.linalg.norm(parameters[3:]))
    cross = np.cross(np.eye(3), parameters[3:] / (angle or 1.0))
    pose[:3, :3] += np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
    return pose


def distance_mm(pose: Affine, other: Affine, points_mm: Points) -> float:
    """The root mean square of how far apart two poses put the points."""
    return float(np.sqrt(np.square(mapped(pose - other, points_mm)).sum(axis=0).mean()))
