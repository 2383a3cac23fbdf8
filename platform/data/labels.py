"""Label schemes, and the one form that labels take inside the program.

That form is *depth*, a uint8 volume that counts the nested regions around a voxel: 0 background, 1 oedema,
2 core that does not enhance, 3 enhancing tumour. Region r of REGIONS is `depth > r`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.errors import InputError

REGIONS = ("WT", "TC", "ET")

# Each scheme's stored values, and the depth of each.
SCHEMES: dict[str, dict[int, int]] = {
    "brats2021": {0: 0, 1: 2, 2: 1, 4: 3},
    "brats2023": {0: 0, 1: 2, 2: 1, 3: 3},
    "brats2024": {0: 0, 1: 2, 2: 1, 3: 3, 4: 0},  # 4 is the resection cavity
    "brats2024-ped": {0: 0, 1: 3, 2: 2, 3: 2, 4: 1},  # 3 is a cyst
    "lumiere": {0: 0, 1: 3, 2: 2, 3: 1},
    "msd": {0: 0, 1: 1, 2: 2, 3: 3},
}


def check_scheme(scheme: str) -> str:
    if scheme not in SCHEMES:
        raise InputError(f"'{scheme}' is not a label scheme. --labels takes one of {', '.join(SCHEMES)}.")
    return scheme


def to_depth(values: NDArray[Any], scheme: str | None, source: str = "The label volume") -> NDArray[np.uint8]:
    """Depth from stored values of any numeric type. Errors call the volume `source`.

    A value that the scheme lacks is refused, and so is an unknown scheme unless the volume is empty.
    """
    labelled = values != 0
    found = values[labelled]
    whole = np.rint(found) if found.dtype.kind == "f" else found
    if found.dtype.kind == "f" and not _stands_for_whole_numbers(found):
        raise InputError(
            f"{source} holds fractions or NaNs, so it is not a label map. "
            "If it was resampled, resample the original again with nearest-neighbour interpolation."
        )
    present = {int(value) for value in np.unique(whole)} - {0}
    table = SCHEMES[check_scheme(scheme)] if scheme else {0: 0}
    if stray := sorted(present - table.keys()):
        fitting = [name for name, other in SCHEMES.items() if present <= other.keys()]
        remedy = (
            f"Say which it is with --labels SCHEME (these values fit {', '.join(fitting)})."
            if fitting
            else "No --labels scheme has these values: correct the file."
        )
        listed = ", ".join(map(str, stray[:8])) + (", …" if len(stray) > 8 else "")
        if not scheme:
            raise InputError(f"{source} holds the values {listed}, and nothing names its label scheme. {remedy}")
        count = np.count_nonzero(~np.isin(whole, list(table)))
        raise InputError(f"{source} has {count:,} voxels labelled {listed}, which the scheme {scheme} lacks. {remedy}")
    depth = np.zeros(values.shape, np.uint8)
    depth[labelled] = np.array([table.get(value, 0) for value in range(5)], np.uint8)[whole.astype(np.uint8)]
    return depth


def _stands_for_whole_numbers(values: NDArray[Any]) -> bool:
    """A file's scale factor can turn 1 into 0.988, but in every voxel alike. Interpolation makes many such values."""
    distinct = np.unique(values)
    if not np.isfinite(distinct).all():
        return False
    errors = np.abs(distinct - np.rint(distinct))
    one_each = len(np.unique(np.rint(distinct))) == len(distinct)
    return bool((errors < (0.1 if one_each else 0.01)).all())


def from_depth(depth: NDArray[Any], scheme: str) -> NDArray[np.uint8]:
    """The values that `scheme` stores. Where it has two for one depth, the lower is used."""
    table = SCHEMES[check_scheme(scheme)]
    values = np.array([min(value for value in table if table[value] == level) for level in range(4)], np.uint8)
    return values.take(depth)


def count_regions(depth: NDArray[np.uint8]) -> tuple[int, int, int]:
    """The voxels in WT, TC and ET."""
    whole, core, enhancing = (int(np.count_nonzero(depth > region)) for region in range(3))
    return whole, core, enhancing
