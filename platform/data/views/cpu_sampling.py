"""What `grid_sample` computes, for a CPU, where PyTorch's own takes as long as a network's forward pass."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Coordinates = NDArray[np.float32]


@numba.njit(cache=True, nogil=True, fastmath=True)
def trilinear(image: NDArray[Any], x: Coordinates, y: Coordinates, z: Coordinates) -> NDArray[np.float32]:
    """(N, C) from (I, J, K, C) at N points. Voxels outside the image count as zero."""
    rows, columns, slices, channels = image.shape
    sampled = np.zeros((len(x), channels), np.float32)
    one = np.float32(1)
    for n in range(len(x)):
        i, j, k = int(np.floor(x[n])), int(np.floor(y[n])), int(np.floor(z[n]))
        u, v, w = x[n] - np.float32(i), y[n] - np.float32(j), z[n] - np.float32(k)
        if 0 <= i < rows - 1 and 0 <= j < columns - 1 and 0 <= k < slices - 1:
            a, b, d = np.uint32(i), np.uint32(j), np.uint32(k)  # unsigned, so that Numba does not test their signs
            a1, b1, d1 = np.uint32(i + 1), np.uint32(j + 1), np.uint32(k + 1)
            w00, w01, w10, w11 = (one - u) * (one - v), (one - u) * v, u * (one - v), u * v
            for c in range(channels):
                near = w00 * image[a, b, d, c] + w01 * image[a, b1, d, c]
                near += w10 * image[a1, b, d, c] + w11 * image[a1, b1, d, c]
                far = w00 * image[a, b, d1, c] + w01 * image[a, b1, d1, c]
                far += w10 * image[a1, b, d1, c] + w11 * image[a1, b1, d1, c]
                sampled[n, c] = near + w * (far - near)
            continue
        for p in range(max(i, 0), min(i + 2, rows)):
            for q in range(max(j, 0), min(j + 2, columns)):
                for r in range(max(k, 0), min(k + 2, slices)):
                    weight = (one - abs(x[n] - p)) * (one - abs(y[n] - q)) * (one - abs(z[n] - r))
                    for c in range(channels):
                        sampled[n, c] += weight * image[p, q, r, c]
    return sampled


@numba.njit(cache=True, nogil=True)
def nearest(labels: NDArray[np.uint8], x: Coordinates, y: Coordinates, z: Coordinates) -> NDArray[np.uint8]:
    """(N,) from (I, J, K) at N points, and zero outside it."""
    rows, columns, slices = labels.shape
    sampled = np.zeros(len(x), np.uint8)
    for n in range(len(x)):
        i, j, k = int(np.rint(x[n])), int(np.rint(y[n])), int(np.rint(z[n]))
        if 0 <= i < rows and 0 <= j < columns and 0 <= k < slices:
            sampled[n] = labels[np.uint32(i), np.uint32(j), np.uint32(k)]
    return sampled
