"""Scores of a predicted mask against a reference, by the rules of BraTS 2023.

`omtseg.metrics.region.score_region` gives every score. It is not imported here because it loads Numba and SciPy.
"""

from omtseg.metrics.overlap import dice

__all__ = ["dice"]
