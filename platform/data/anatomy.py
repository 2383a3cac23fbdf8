"""Checks that judge files by what they show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.errors import InputError


def has_skull(image: NDArray[Any], foreground: NDArray[np.bool_], spacing_mm: Sequence[float]) -> bool:
    return bool(np.count_nonzero(foreground) * np.prod(spacing_mm) > 3.5e6)


def check_scans(
    image: NDArray[np.float32], brain: NDArray[np.bool_], spacing_mm: Sequence[float], paths: Mapping[str, str]
) -> None:
    if has_skull(image, brain, spacing_mm):
        raise InputError(f"{next(iter(paths.values()))} has the skull on. The scans need skull stripping first.")


def check_label_extent(values: NDArray[Any], brain: NDArray[np.bool_], path: str) -> None:
    if np.count_nonzero(values) > 0.8 * np.count_nonzero(brain):
        raise InputError(f"{path} labels the whole brain, which fits no label scheme. Set healthy tissue to 0.")


def check_labels(
    depth: NDArray[np.uint8],
    tumour_voxels: int,
    image: Mapping[str, NDArray[np.float32]],
    brain: NDArray[np.bool_],
    spacing_mm: Sequence[float],
    scheme: str,
    path: str,
) -> None:
    if np.count_nonzero(depth[brain]) < 0.5 * tumour_voxels:
        raise InputError(f"{path} puts most of the tumour outside the brain. Check that it belongs to these scans.")
