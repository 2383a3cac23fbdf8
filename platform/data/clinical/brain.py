"""Find the brain in a scan of a head, with the two networks of deepbet (Fisch et al. 2024).

The first locates the brain, and the second outlines it within that box.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from omtseg.data.clinical.volume import Volume, scaling, shift
from omtseg.data.images.background import filled
from omtseg.metrics.boxes import Box, bounding_box

_LOCATING_SIDE = 64
_OUTLINING_SIDE = 128  # any less, and the mask takes in some scalp
_MARGIN = 0.1  # of the brain's length, on each side


def find_brain(head: Volume) -> Volume | None:
    """The probability of brain, or None if there is none. `head` is in RAS order, and at best a T1."""
    low, high = np.percentile(head.voxels[::3, ::3, ::2], (0.5, 99.5)).tolist()
    if high <= low:
        return None
    head = Volume(((head.voxels - np.float32(low)) / np.float32(high - low)).clip(0, 1), head.affine)
    located = _probability("bbox_model", head, tuple(slice(0, size) for size in head.voxels.shape), _LOCATING_SIDE)
    box = bounding_box(_largest_piece(located.voxels > 0.5), False)
    if box is None:
        return None
    spans = []
    for span, size in zip(box, head.voxels.shape, strict=True):
        margin, scale = _MARGIN * (span.stop - span.start), size / _LOCATING_SIDE
        spans.append(
            slice(max(int((span.start - margin) * scale), 0), min(int((span.stop + margin) * scale) + 1, size))
        )
    outlined = _probability("model", head, tuple(spans), _OUTLINING_SIDE)
    return outlined if outlined.voxels.max() > 0.5 else None


def solid(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The largest piece, with its holes filled."""
    return filled(_largest_piece(mask))


def _largest_piece(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    pieces, count = ndimage.label(mask)
    return mask if count < 2 else np.asarray(pieces == np.bincount(pieces[mask]).argmax())


def _probability(network: str, head: Volume, box: Box, side: int) -> Volume:
    import torch
    from torch.nn.functional import interpolate

    from omtseg.data.clinical.deepbet_network import brain_logits

    voxels = torch.from_numpy(np.ascontiguousarray(head.voxels[box]))
    with torch.no_grad():
        # Thick slices are repeated. Blending them would fill in the dark bone between the brain and the scalp.
        cube = interpolate(voxels[None, None], [min(size, side) for size in voxels.shape], mode="trilinear")
        cube = interpolate(cube, (side,) * 3, mode="nearest-exact")[0, 0]
        spread, mean = torch.std_mean(cube)
        cube = cube.sub_(mean).mul_(0.226 / spread.clamp(min=1e-6)).add_(0.449)  # as the networks were trained
        probability = brain_logits(network, cube).sigmoid_().numpy()
    to_head = shift([span.start for span in box]) @ scaling(np.divide(voxels.shape, side))
    return Volume(probability, head.affine @ to_head)
