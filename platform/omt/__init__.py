"""Optimal mass transport from a brain to a cube."""

from omtseg.omt.cube_map import CubeMap
from omtseg.omt.solver import solve

__all__ = ["CubeMap", "solve"]
