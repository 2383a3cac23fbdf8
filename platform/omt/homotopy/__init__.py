"""The solver of paper 1: a tetrahedral mesh, a boundary map through the sphere, and a homotopy for the interior."""

from omtseg.omt.homotopy.solver import MeshMap, map_mesh, solve_homotopy

__all__ = ["MeshMap", "map_mesh", "solve_homotopy"]
