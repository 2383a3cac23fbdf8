"""Limits and refusals that the settings and the solvers share."""

MAX_CUBE_SIZE = 320
MESH_ONLY = (
    "belong to the homotopy solver, which moves a mesh to the cube in steps. "
    "The entropic solver has neither mesh nor steps: leave them out, or choose the homotopy solver."
)
