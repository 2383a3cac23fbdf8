"""From a density to the cube's grid by way of a tetrahedral mesh."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omtseg.errors import InputError, MapError
from omtseg.omt.homotopy.boundary import map_to_cube_surface
from omtseg.omt.homotopy.interior import map_interior
from omtseg.omt.homotopy.locate import invert_on_grid
from omtseg.omt.homotopy.mesh import Mesh, mask_frame, mesh_mask, refine_mesh, sample_density
from omtseg.omt.homotopy.simplices import Flags, Floats, ring_mean, ring_sums, signed_volumes

DEFAULT_CELLS = 26
_MIN_CELLS, _MAX_CELLS = 8, 80
# Eq. 8 divides by mass, so empty space and faint tissue get these shares of the brain's median density.
_EMPTY_DENSITY, _FAINTEST_DENSITY = 0.15, 0.01
_MAX_EMPTY_MASS = 0.2
_MAX_FOLDED_MASS = 0.005
# At this distortion half of the mass is in the wrong place.
_MAX_DISTORTION = 1.0
_OTHER_SOLVER = "omt.solver=entropic, which needs no mesh"


@dataclass(frozen=True)
class MeshMap:
    """A piecewise linear map from a mesh of the brain onto the centred unit cube."""

    mesh: Mesh  # in voxel index coordinates
    masses: Floats  # (T,), summing to one
    source: Floats  # (V, 3): the mesh's points, centred on the centre of mass and scaled to unit volume
    image: Floats  # (V, 3)
    folded_before_repair: int

    def vertex_distortions(self) -> Floats:
        """The local mass distortion (V,) of eq. 10: a quarter of Σ |mass − volume| over each 1-ring."""
        errors = np.abs(self.masses - signed_volumes(self.image, self.mesh.tets))
        return ring_sums(self.mesh.tets, errors, len(self.image)) / 4

    def mass_ratios(self) -> Floats:
        """The local mass ratio (V,): each 1-ring's mass over its mapped volume."""
        tets, count = self.mesh.tets, len(self.image)
        return ring_sums(tets, self.masses, count) / ring_sums(tets, np.abs(signed_volumes(self.image, tets)), count)

    def diagnostics(self) -> dict[str, float]:
        """The paper's figures on the mesh (eq. 4, eq. 10 and its Table 1), and the mesh's size."""
        tets, ratios = self.mesh.tets, self.mass_ratios()
        folded = signed_volumes(self.image, tets) <= 0
        vertex_masses = ring_sums(tets, self.masses, len(self.image)) / 4
        return {
            "vertices": float(len(self.image)),
            "tetrahedra": float(len(tets)),
            "mass_distortion": float(self.vertex_distortions().sum()),
            "mass_ratio_mean": float(ratios.mean()),
            "mass_ratio_sd": float(ratios.std()),
            "mesh_transport_cost": float(vertex_masses @ ((self.image - self.source) ** 2).sum(axis=1)),
            "folded_tetrahedra": float(folded.sum()),
            "folded_before_repair": float(self.folded_before_repair),
            "folded_mass": float(self.masses[folded].sum()),
        }


def solve_homotopy(
    density: NDArray[np.floating],
    spacing_mm: tuple[float, float, float],
    size: int,
    *,
    partitions: int = 11,
    mesh_mm: float | None = None,
    refine: Flags | None = None,
) -> tuple[NDArray[np.float32], dict[str, float]]:
    """Map a density (I, J, K) to a cube by Algorithms 1 and 2 of paper 1. The arguments are those of `map_mesh`.

    Returns the voxel index coordinates (3, size, size, size) of the cube's cell centres, and `MeshMap.diagnostics`.
    Raises MapError in place of a map that is folded or far from preserving mass.
    """
    mapped = map_mesh(density, spacing_mm, partitions=partitions, mesh_mm=mesh_mm, refine=refine)
    figures = mapped.diagnostics()
    # Written so that NaN fails too.
    if not (figures["folded_mass"] <= _MAX_FOLDED_MASS and figures["mass_distortion"] <= _MAX_DISTORTION):
        raise MapError(
            f"The mesh could not follow this density in {partitions} homotopy steps: {figures['folded_mass']:.1%} of "
            f"the mass is in inverted cells, and the mass distortion is {figures['mass_distortion']:.2f}. "
            f"Use more omt.partitions, a lower gamma, or {_OTHER_SOLVER}."
        )
    mesh = mapped.mesh
    cube_to_voxel = invert_on_grid(mesh.points, mapped.image, mesh.tets, mesh.triangles, size)
    return np.ascontiguousarray(cube_to_voxel.T, np.float32).reshape(3, size, size, size), figures


def map_mesh(
    density: NDArray[np.floating],
    spacing_mm: tuple[float, float, float],
    *,
    partitions: int = 11,
    mesh_mm: float | None = None,
    refine: Flags | None = None,
) -> MeshMap:
    """Mesh the support of a density (I, J, K), and map the mesh to the cube in `partitions` homotopy steps.

    `mesh_mm` is the mean edge of the lattice's cells, of 12 tetrahedra each. By default 26 cells span the brain, about
    4.4 mm for an adult. Edges inside the mask `refine` (I, J, K) are halved.

    Two things differ from the paper. A tetrahedron's mass is the density's integral over it, where eq. 1 reads four
    voxels. And the surface is scaled to equal variance along the three axes before Algorithm 1: otherwise a box's
    long faces wrap around the cube's edges, though its transport map is linear.
    """
    if not isinstance(partitions, int | np.integer) or partitions < 1:
        raise InputError(f"partitions must be a whole number of 1 or more, but is {partitions}.")
    if mesh_mm is not None and not 0 < mesh_mm < np.inf:
        raise InputError(f"mesh_mm must be a positive length, but is {mesh_mm}.")
    if refine is not None and refine.shape != density.shape:
        raise InputError(f"refine must have the density's shape {density.shape}, but has {refine.shape}.")
    spacing = np.array(spacing_mm, np.float64)
    support = density > 0
    cells = _count_cells(np.count_nonzero(support) * spacing.prod(), mesh_mm)
    mesh = mesh_mask(support, cells)
    if refine is not None:
        mesh = refine_mesh(mesh, refine, spacing)
    volumes = signed_volumes(mesh.points, mesh.tets)
    means, filled = sample_density(mesh, np.ascontiguousarray(density / np.median(density[support]), np.float64))
    tissue = np.divide(means, filled, out=np.ones_like(means), where=filled > 0)
    masses = np.maximum(means, np.clip(tissue, _FAINTEST_DENSITY, _EMPTY_DENSITY)) * volumes
    empty_mass = 1 - means @ volumes / masses.sum()
    if empty_mass > _MAX_EMPTY_MASS:
        raise MapError(
            f"The mask cannot be meshed as one solid: empty space would take {empty_mass:.0%} of the cube. "
            f"Check that it is one skull-stripped brain, or use {_OTHER_SOLVER}."
        )
    masses /= masses.sum()

    count = len(mesh.points)
    boundary, triangles = mesh.surface()
    # The density of the tissue beside each boundary vertex, or the median where there is none.
    ring_mass, ring_volume = (ring_sums(mesh.tets, (x + 0.05) * volumes, count)[boundary] for x in (means, filled))
    smooth = ring_mean(triangles, len(boundary))
    surface_density = smooth @ (smooth @ np.maximum(ring_mass / ring_volume, _EMPTY_DENSITY))
    centre, half_sides = mask_frame(support)
    target = map_to_cube_surface((mesh.points[boundary] - centre) / half_sides, triangles, surface_density, cells)

    centre_of_mass = ring_sums(mesh.tets, masses, count) @ mesh.points / 4
    source = (mesh.points - centre_of_mass) * spacing / np.cbrt(volumes.sum() * spacing.prod())
    image, folded = map_interior(source, mesh.tets, masses, boundary, target, partitions)
    return MeshMap(mesh, masses, source, image, folded)


def _count_cells(volume_mm3: float, mesh_mm: float | None) -> int:
    if mesh_mm is None:
        return DEFAULT_CELLS
    side_mm = float(np.cbrt(volume_mm3))
    cells = round(side_mm / mesh_mm)
    if cells > _MAX_CELLS:
        raise MapError(
            f"A mesh of {mesh_mm:g} mm would have {12 * cells**3:,} tetrahedra. "
            f"Set mesh_mm to {np.ceil(10 * side_mm / _MAX_CELLS) / 10:g} or more."
        )
    return max(cells, _MIN_CELLS)
