"""The entropy-regularised transport map between regular grids.

With masses μ at cell centres x of the brain, and n³ equal masses at cell centres y of a cube of
the brain's volume, the plan is uᵢ Kᵢⱼ vⱼ with Kᵢⱼ ∝ exp(xᵢ·yⱼ/ε). Eliminating u = μ / Kᵀv leaves a
smooth convex problem in ψ = log v:

    minimise  Σᵢ μᵢ log (Kᵀ e^ψ)ᵢ − mean(ψ),     whose gradient is (r − 1)/n³,  r = n³ v · Ku.

It is solved from coarse grids to fine ones by L-BFGS with a line search, so every step makes
progress and an overflow is only a rejected step. The map T(y) = K(x·u) / K(u) is the gradient of a
convex function, so it cannot fold, and no mesh is needed: the mask may have holes or many pieces.
K is a product of one small matrix per axis, so all heavy work is matrix multiplication.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omtseg.errors import MapError
from omtseg.omt.grids import Spacing, apply_axes, overlaps
from omtseg.omt.quality import count_folds

TOLERANCE = 0.005  # on mean |r − 1|
CELL_RATIO = 1.1  # a brain cell's side over a cube cell's
BLUR_RATIO = 0.8  # √ε over a brain cell's side
MAX_CELLS = 160  # along one axis, however far a speck lies from the brain
MAX_EVALUATIONS = 120  # per level
PATIENCE = 12
MEMORY = 8
FLOOR = 1e-300  # Kᵀv underflows far from all mass
COARSEST_USABLE = 16  # a fallback below this many cube cells a side is too blurred to be called a map
_LEVELS = ((64, (8, 16, 32, 64)), (32, (12, 24, 48)), (0, (8, 16, 32)))  # for more points a side than the first


@dataclass(frozen=True)
class Brain:
    """A density in coordinates centred on its mass, in units of the cube's side."""

    mass: Tensor  # (I, J, K)
    edges: list[Tensor]  # of the cells along each axis
    stretch: list[float]  # s = √12 · std along each axis: the linear map with the same spread


class Level:
    """The problem at one resolution: `n` cube cells a side."""

    def __init__(self, brain: Brain, n: int) -> None:
        self.n = n
        self.stretch = brain.stretch
        self.epsilon = (BLUR_RATIO * CELL_RATIO / n) ** 2
        self.edges, shares = [], []
        for edges, stretch in zip(brain.edges, brain.stretch, strict=True):
            # The blur along a squeezed axis is √s smaller, and cells must stay within it.
            cell = CELL_RATIO / n * math.sqrt(min(stretch, 1.0))
            first, last = float(edges[0]), float(edges[-1])
            count = min(math.ceil((last - first) / cell), MAX_CELLS)
            new = torch.linspace(first, last, count + 1, dtype=torch.float64, device=edges.device)
            self.edges.append(new)
            shares.append((overlaps(new, edges) / edges.diff()).to(brain.mass.dtype))
        self.centres = [(edges[1:] + edges[:-1]) / 2 for edges in self.edges]
        mass = apply_axes(brain.mass, shares).double()
        self.mass = mass.div_(mass.sum())
        self.to_cube = self.kernels(cube_axis(n, mass.device))
        self.to_brain = [kernel.T.contiguous() for kernel in self.to_cube]
        self._build_preconditioner()

    def kernels(self, y: Tensor) -> list[Tensor]:
        """K along each axis, (y, cells). Completing the square with s leaves the map alone and exponents small."""
        return [
            torch.exp(-((x - s * y[:, None]) ** 2) / (2 * s * self.epsilon))
            for x, s in zip(self.centres, self.stretch, strict=True)
        ]

    def _build_preconditioner(self) -> None:
        """For a linear map the Hessian is diagonal in the cosine basis: 1 − exp(−ε Σ k²/s)."""
        index = torch.arange(self.n, device=self.mass.device, dtype=torch.float32)
        self.cosines = torch.cos(math.pi * index[:, None] * (index + 0.5) / self.n) * math.sqrt(2 / self.n)
        self.cosines[0] /= math.sqrt(2)
        a, b, c = (self.epsilon * (math.pi * index) ** 2 / s for s in self.stretch)
        self.gains = -1 / torch.expm1(-(a[:, None, None] + b[:, None] + c))
        self.gains[0, 0, 0] = 0

    def precondition(self, gradient: Tensor) -> Tensor:
        spectrum = apply_axes(gradient.view_as(self.gains), [self.cosines] * 3).mul_(self.gains)
        return apply_axes(spectrum, [self.cosines.T] * 3).flatten()

    def evaluate(self, psi: Tensor) -> tuple[float, Tensor, Tensor]:
        """Return n³ times the objective, its gradient r − 1 (flat, float32), and u."""
        low, high = torch.aminmax(psi)
        v = psi - (low + high) / 2
        total = v.sum()
        reach = apply_axes(v.exp_(), self.to_brain).clamp_(min=FLOOR)
        u = self.mass / reach
        objective = self.n**3 * torch.dot(self.mass.flatten(), reach.log_().flatten()) - total
        gradient = apply_axes(u, self.to_cube).mul_(v).float().mul_(self.n**3).sub_(1)
        return float(objective), gradient.flatten(), u

    def potential(self, u: Tensor, finer: "Level") -> Tensor:
        """ψ on a finer level's cube. The potential ε·ψ is what carries over."""
        return apply_axes(u, self.kernels(cube_axis(finer.n, u.device))).log_().mul_(-self.epsilon / finer.epsilon)

    def read_map(self, u: Tensor, y: Tensor) -> Tensor:
        """T at the n³ places of the cube whose coordinates are `y`: (3, n, n, n), float32.

        Prediction computes every point. Interpolating between fewer is quicker, but folds where T bends sharply.
        """
        size, plain = len(y), self.kernels(y)
        weighted = [kernel * x for kernel, x in zip(plain, self.centres, strict=True)]
        points = torch.empty((3, size, size, size), dtype=torch.float32, device=u.device)
        partial = [(matrix @ u.flatten(1)).view(size, *u.shape[1:]) for matrix in (plain[0], weighted[0])]
        last, weighted_last = plain[2].T.contiguous(), weighted[2].T.contiguous()
        slab = 2 if u.device.type == "cpu" else size  # to stay in cache
        for start in range(0, size, slab):
            base, along_0 = (volume[start : start + slab] for volume in partial)
            plane = plain[1] @ base
            total = plane @ last
            for axis, moment in enumerate(
                (plain[1] @ along_0 @ last, weighted[1] @ base @ last, plane @ weighted_last)
            ):
                points[axis, start : start + slab] = moment.div_(total)
        return points


def cube_axis(n: int, device: torch.device) -> Tensor:
    """Centres of n cells across [−½, ½]."""
    return (torch.arange(n, dtype=torch.float64, device=device) + 0.5) / n - 0.5


def minimise(level: Level, psi: Tensor, tolerance: float) -> tuple[Tensor, float, int]:
    """Run preconditioned L-BFGS from `psi`. Return u, the residual mean |r − 1|, and the evaluations made."""
    objective, gradient, u = level.evaluate(psi)
    residual = float(gradient.abs().mean())
    history: list[tuple[Tensor, Tensor, float]] = []
    evaluations = 1
    while residual >= tolerance and math.isfinite(residual) and evaluations < MAX_EVALUATIONS:
        # The gradient's mean is the mass that underflow has put out of reach. No step brings that back.
        if evaluations > PATIENCE and abs(float(gradient.mean())) >= tolerance:
            break
        direction = _descent(level, gradient, history)
        slope = float(torch.dot(direction, gradient))
        step = 1.0
        while True:
            moved = torch.add(psi, direction.view_as(psi), alpha=step)
            new_objective, new_gradient, new_u = level.evaluate(moved)
            new_residual = float(new_gradient.abs().mean())
            evaluations += 1
            if math.isfinite(new_residual) and new_objective <= objective + 1e-4 * step * slope:
                break
            if evaluations >= MAX_EVALUATIONS:
                return u, residual, evaluations
            step *= 0.3
        change = new_gradient - gradient
        curvature = step * float(torch.dot(direction, change))
        if curvature > 0:
            history = [*history[1 - MEMORY :], (direction.mul_(step), change, curvature)]
        psi, objective, gradient, u, residual = moved, new_objective, new_gradient, new_u, new_residual
    return u, residual, evaluations


def _descent(level: Level, gradient: Tensor, history: Sequence[tuple[Tensor, Tensor, float]]) -> Tensor:
    """The two-loop recursion, around the cosine preconditioner."""
    direction = -gradient
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(float(torch.dot(step, direction)) / curvature)
        direction.sub_(change, alpha=weights[-1])
    direction = level.precondition(direction).mul_(0.75)
    for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
        direction.add_(step, alpha=weight - float(torch.dot(change, direction)) / curvature)
    return direction


def solve_entropic(
    density: Tensor, spacing_mm: Spacing, size: int, origin: Sequence[int], knots: int | None = None
) -> tuple[Tensor, dict[str, float]]:
    """Map a cube of size³ points onto `density` (I, J, K; float32), whose first voxel has index `origin`.

    Returns their voxel coordinates (3, size, size, size) and the evidence: `level` (cube cells a side of
    the finest level that gave a valid map), `target_level`, `residual` and `evaluations`.
    """
    side_mm = (int(torch.count_nonzero(density)) * math.prod(spacing_mm)) ** (1 / 3)
    voxel = [spacing / side_mm for spacing in spacing_mm]
    brain, centre_voxels = centred(density, voxel)
    # A level much finer than the cube would only cost time.
    schedule = next(levels for least, levels in _LEVELS if (knots or size) > least)
    finest = Level(brain, schedule[-1])
    levels = [*(Level(Brain(finest.mass, finest.edges, brain.stretch), n) for n in schedule[:-1]), finest]

    solved: list[tuple[Level, Tensor, float]] = []
    evaluations = 0
    for level in levels:
        psi = solved[-1][0].potential(solved[-1][1], level) if solved else level.mass.new_zeros((level.n,) * 3)
        u, residual, count = minimise(level, psi, TOLERANCE)
        evaluations += count
        if not residual < TOLERANCE:
            break
        solved.append((level, u, residual))

    y = cube_axis(size, density.device)
    if knots is not None:
        y = torch.lerp(y[0], y[-1], torch.linspace(0, 1, knots, dtype=y.dtype, device=y.device))
    for level, u, residual in reversed(solved):
        points = level.read_map(u, y)
        if level.n >= COARSEST_USABLE and _unfold(points, y.float(), brain.stretch):
            for axis in range(3):
                points[axis].div_(voxel[axis]).add_(centre_voxels[axis] + origin[axis])
            evidence = {"level": level.n, "target_level": schedule[-1], "residual": residual}
            return points, {**evidence, "evaluations": evaluations, "folds": 0}
    raise MapError(
        "The entropic solver found no valid map: the mask is too scattered or the density too uneven. "
        "Check that the scans are skull-stripped, or lower γ."
    )


def centred(density: Tensor, voxel: Sequence[float]) -> tuple[Brain, list[float]]:
    """The density about its centre of mass, and that centre in voxels."""
    plane_JK = density.sum(0).double()
    edges, stretch, centre_voxels = [], [], []
    for profile, step in zip((density.sum((1, 2)).double(), plane_JK.sum(1), plane_JK.sum(0)), voxel, strict=True):
        profile = profile / profile.sum()
        index = torch.arange(len(profile) + 1, dtype=torch.float64, device=density.device)
        centre = float(profile @ index[:-1])
        stretch.append(step * math.sqrt(12 * float(profile @ (index[:-1] - centre) ** 2) + 1))
        edges.append((index - 0.5 - centre) * step)
        centre_voxels.append(centre)
    return Brain(density, edges, stretch), centre_voxels


def _unfold(points: Tensor, y: Tensor, stretch: Sequence[float]) -> bool:
    """Make `points` fold-free in place, and say whether that succeeded.

    Where many cube points share one cell, or jump a gap, the Jacobian is nearly singular and rounding decides
    its sign. A little of the linear map, itself a convex gradient, makes it definite.
    """
    for share in (1e-3, 3e-3, 1e-2, 2e-2):
        if count_folds(points) == 0:
            return True
        for axis, s in enumerate(stretch):
            points[axis].movedim(axis, -1).lerp_(s * y, share)
    return count_folds(points) == 0
