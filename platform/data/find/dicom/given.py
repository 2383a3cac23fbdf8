"""DICOM that a user names: a study with some series chosen by their numbers, or a series for each sequence."""

import functools
import re
from collections.abc import Mapping

from omtseg import storage
from omtseg.data.find.dicom import sources
from omtseg.data.find.dicom.choice import listed
from omtseg.data.find.dicom.studies import Scan, Sorted, Study, sort_dicom
from omtseg.data.find.names import image_stem
from omtseg.errors import InputError

_MOST_LISTED = 8


class GivenDicom:
    """Each folder's headers are read once, however often it is named."""

    def __init__(self) -> None:
        self._sorted = functools.cache(_sort)

    def study(self, path: str, case: str | None) -> Study:
        """The one study in a folder or a zip, or of several the one that `check` calls `case`."""
        studies = self._sorted(path).studies
        if not studies:
            raise InputError("the dicom cell names no folder or zip that holds DICOM. Check the path.")
        if len(studies) == 1:
            return studies[0]
        if named := [study for study in studies if study.name == case]:
            return named[0]
        some = ", ".join(study.name for study in studies[:_MOST_LISTED]) + ", …" * (len(studies) > _MOST_LISTED)
        raise InputError(f"the dicom cell holds {len(studies)} studies. Write one's name in the case column: {some}.")

    def series(self, paths: Mapping[str, str]) -> dict[str, Scan]:
        """The series of each sequence whose path is a folder or a zip of one series, or any one file of a series."""
        scans = {}
        for sequence, path in paths.items():
            found = [] if image_stem(path) else self._scans(path)
            if len(found) == 1 and found[0].stack.files == (path,) and found[0].stack.shape[2] == 1:
                found = [scan for scan in self._scans(storage.parent(path)) if path in scan.stack.files] or found
            if len(found) > 1:
                raise InputError(
                    f"the {sequence} scan is given as a folder of {len(found)} series: {listed(found[:_MOST_LISTED])}. "
                    "Give one file of the series that you mean."
                )
            if found and found[0].stack.fault:
                raise InputError(f"the {sequence} scan, {listed(found)}, {found[0].stack.fault}. Export it again.")
            if found:
                scans[sequence] = found[0]
        return scans

    def _scans(self, path: str) -> list[Scan]:
        return [scan for study in self._sorted(path).studies for scan in study.scans]


def numbered(study: Study, numbers: Mapping[str, str | None]) -> dict[str, Scan | None]:
    """The series that a manifest's cells choose. None stands for a sequence that is to be left out."""
    by_label = {scan.label: scan for scan in study.scans}
    chosen: dict[str, Scan | None] = {}
    for sequence, cell in numbers.items():
        match = re.fullmatch(r"(?:series|#)? ?0*(\d+)(?:\.0+)?([a-z]*)", (cell or "").lower())
        chosen[sequence] = by_label.get(match[1] + match[2]) if match else None
        if cell is not None and chosen[sequence] is None:
            raise InputError(f"the {sequence} cell is not the number of a series. Write one of {', '.join(by_label)}.")
    scans = [scan.label for scan in chosen.values() if scan]
    if len(set(scans)) < len(scans):
        raise InputError("one series is chosen for two sequences. Correct one of the cells.")
    return chosen


def _sort(path: str) -> Sorted:
    files = list(storage.list_files(path))
    root = path if files or not storage.exists(path) else storage.parent(path)
    found = sort_dicom(root, files if root == path else [path])
    if found.problems and sources.is_zip(path):
        raise InputError(found.problems[0].message)
    return found
