"""The hash by which a scan is known again. Models store it, so it must never change."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.metrics.boxes import bounding_box


def of_scan(scan: NDArray[Any], background: Any = 0) -> str:
    """A one-way hash of which voxels of an RAS array are brighter than their neighbours."""
    scan = scan[bounding_box(scan, background) or ...]
    sampled = np.ascontiguousarray(scan[::2, ::2], np.float32)
    one, other = sampled[..., 1:], sampled[..., :-1]
    both = (one != np.float32(background)) & (other != np.float32(background))
    pattern = np.packbits([both, both & (one > other), both & (one < other)])
    return hashlib.sha256(repr(scan.shape).encode() + pattern.tobytes()).hexdigest()[:32]
