"""The box around what a volume holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]

EMPTY_BOX: Box = (slice(0, 0),) * 3


def bounding_box(volume: NDArray[Any], background: Any = 0, *, margin: int | Sequence[int] = 0) -> Box | None:
    """The smallest box around the voxels of (I, J, K) that differ from `background`, as NaNs do, or None.

    It is widened by `margin` voxels, which may differ by axis, as far as the grid allows.
    """
    if not volume.size:
        return None
    # In memory order and forwards, NumPy reduces with vector instructions.
    axes = np.argsort(np.abs(volume.strides))[::-1]
    forwards = tuple(slice(None, None, 1 if stride >= 0 else -1) for stride in volume.strides)
    planes = volume[forwards].transpose(axes)
    if background == 0 and planes.itemsize <= 8:
        shadow = np.bitwise_or.reduce(planes.view(f"u{planes.itemsize}")).view(planes.dtype) != 0
    else:
        shadow = (planes != background).any(axis=0)
    if not shadow.any():
        return None
    filled = np.zeros(len(planes), bool)
    for inwards in (range(len(planes)), reversed(range(len(planes)))):
        filled[next(index for index in inwards if (planes[index] != background).any())] = True
    extents = dict(zip(axes.tolist(), (filled, shadow.any(axis=1), shadow.any(axis=0)), strict=True))
    box = []
    for axis, widening in enumerate(np.broadcast_to(margin, 3).tolist()):
        found = np.flatnonzero(extents[axis][forwards[axis]])
        box.append(slice(max(int(found[0]) - widening, 0), min(int(found[-1]) + 1 + widening, volume.shape[axis])))
    return tuple(box)
