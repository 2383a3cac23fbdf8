"""Checks that judge files by what they show. docs/checks.md describes them, and benchmarks/anatomy.py measures them.

Each refuses a case on clear evidence and otherwise flags it. All are blind to the scale of intensities, and a check of
a named sequence applies only where that sequence is present.
"""

from omtseg.data.anatomy.labels import check_label, check_label_extent, check_nesting
from omtseg.data.anatomy.scans import check_scans
from omtseg.data.anatomy.skull import SKULL_REMEDY, has_skull

__all__ = ["SKULL_REMEDY", "check_label", "check_label_extent", "check_nesting", "check_scans", "has_skull"]
