"""Brain-sized densities that are hard to map. Each takes the voxel's side in mm."""

import numpy as np


def _grid(side_mm):
    return np.meshgrid(
        *(np.arange(-half, half, side_mm) + side_mm / 2 for half in (100, 110, 76)), indexing="ij", sparse=True
    )


def _radius(side_mm):
    x, y, z = _grid(side_mm)
    return np.sqrt((x / 66) ** 2 + (y / 84) ** 2 + (z / 62) ** 2)


def _shaped(formula):
    return lambda side_mm: ((_radius(side_mm) <= 1) * formula(*_grid(side_mm), _radius(side_mm))).astype(np.float32)


def _specks(side_mm, base="plain"):
    density = HARD_DENSITIES[base](side_mm)
    density[1, 1, 1] = density[-2, -2, -2] = 1
    density[-5:-2, 2:5, 2:5] = 1
    return density


HARD_DENSITIES = {
    "plain": _shaped(lambda x, y, z, r: 1),
    "split": _shaped(lambda x, y, z, r: abs(x) > 12),
    "thin": _shaped(lambda x, y, z, r: abs(z) < 4),
    "hollow": _shaped(lambda x, y, z, r: r > 0.7),
    "bitten": _shaped(lambda x, y, z, r: (x < 0) | (y < 0)),
    "far specks": _specks,
    "dense pole": _shaped(lambda x, y, z, r: np.exp(4.0 * (y > 50))),
    "dense side": _shaped(lambda x, y, z, r: np.exp(4.0 * (x > 0))),
    "dense ball": _shaped(lambda x, y, z, r: np.exp(4.0 * ((x - 25) ** 2 + (y + 30) ** 2 + z**2 < 400))),
    "bitten, dense pole": _shaped(lambda x, y, z, r: ((x < 0) | (y < 0)) * np.exp(4.0 * (y < -50))),
    "far specks, dense pole": lambda side_mm: _specks(side_mm, "dense pole"),
}
