"""Checks that judge files by what they show. docs/checks.md describes them, and benchmarks/anatomy.py measures them.

Each refuses a case on clear evidence and otherwise flags it. All are blind to the scale of intensities, and a check of
a named sequence applies only where that sequence is present.
"""

from omtseg.data.anatomy.extent import LARGEST_BRAIN_ML
from omtseg.data.anatomy.findings import Finding, refuse_or_flag
from omtseg.data.anatomy.labels import check_label, check_label_extent, check_nesting, outline_fits
from omtseg.data.anatomy.scans import check_scans, scan_findings
from omtseg.data.anatomy.skull import SKULL_REMEDY, foreground_ml, has_skull, is_head

__all__ = [
    "LARGEST_BRAIN_ML",
    "SKULL_REMEDY",
    "Finding",
    "check_label",
    "check_label_extent",
    "check_nesting",
    "check_scans",
    "foreground_ml",
    "has_skull",
    "is_head",
    "outline_fits",
    "refuse_or_flag",
    "scan_findings",
]
