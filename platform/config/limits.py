"""Limits and refusals for settings, and for the files that hold them."""

MAX_CUBE_SIZE = 320
MESH_ONLY = (
    "belong to the homotopy solver, which moves a mesh to the cube in steps. "
    "The entropic solver has neither mesh nor steps: leave them out, or choose the homotopy solver."
)

MAX_YAML_BYTES = 100_000  # also with every alias written out
MAX_YAML_DEPTH = 20
MAX_YAML_VALUE_CHARACTERS = 2000
MAX_JSON_BYTES = 32_000_000
MAX_JSON_VALUES = 2_000_000  # a value of two bytes can take 200 in memory
MAX_TRIALS = 1000
MAX_SPACE_OPTIONS = 1000  # in all of a space's lists together
