"""Rules applied to a finished mask."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.config.settings import PredictSettings


def clean_up(depth: NDArray[np.uint8], voxel_mm3: float, settings: PredictSettings) -> int:
    """Change `depth` in place, and return how many ET voxels it lost.

    Small pieces go, but never the largest, so clean-up cannot empty a mask. Too little ET becomes necrosis.
    """
    boxes = ndimage.find_objects((depth > 0).view(np.uint8))
    if not boxes:
        return 0
    tumour = depth[boxes[0]]
    before = np.count_nonzero(tumour == 3)
    if settings.min_component_mm3:
        pieces, _ = ndimage.label(tumour, np.ones((3, 3, 3)))
        voxels = np.bincount(pieces.ravel())
        tumour[((voxels * voxel_mm3 < settings.min_component_mm3) & (voxels < voxels[1:].max()))[pieces]] = 0
    if np.count_nonzero(tumour == 3) * voxel_mm3 < settings.min_et_mm3:
        tumour[tumour == 3] = 2
    return int(before - np.count_nonzero(tumour == 3))
