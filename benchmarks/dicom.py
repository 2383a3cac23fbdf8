"""How long a study of 10,000 DICOM files takes to sort. The target is 10 s.

    python -m benchmarks.dicom [--like FILE]

The study has four sequences and a perfusion series, in one folder. Each file has the header of FILE, a slice from a
scanner, or else a made-up one with 300 private tags. The pixels are few, since sorting never reads them.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom

from omtseg.data.find.discovery import find_cases
from tests.data import dicom

FILES = 10_000
TARGET_S = 10
SLICES = 40


def write_study(folder: Path, like: str | None) -> None:
    perfusion = {"SeriesNumber": 6, "SeriesDescription": "DSC", "ScanningSequence": "EP"}
    series = [(tags, 1) for tags in dicom.HEADERS.values()] + [(perfusion, FILES // SLICES - len(dicom.HEADERS))]
    for tags, volumes in series:
        for slice_ in dicom.series_datasets(np.ones((128, 128, SLICES)), np.diag([2, 2, 4, 1]), **tags):
            dataset = pydicom.dcmread(like) if like else _with_private_tags()
            dataset.update(slice_)
            dataset.file_meta = slice_.file_meta
            dataset.SOPInstanceUID = uid = f"{slice_.SOPInstanceUID[:55]}.1000"
            file = io.BytesIO()
            pydicom.dcmwrite(file, dataset, enforce_file_format=True)
            for volume in range(volumes):
                own = f"{uid[:-3]}{volume:03}"
                (folder / own).write_bytes(file.getvalue().replace(uid.encode(), own.encode()))


def _with_private_tags() -> pydicom.Dataset:
    dataset = pydicom.Dataset()
    for group in (0x0009, 0x0019, 0x0021):
        block = dataset.private_block(group, "vendor", create=True)
        for element in range(100):
            block.add_new(element, "DS", element)
    return dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--like", metavar="FILE")
    with tempfile.TemporaryDirectory() as folder:
        write_study(Path(folder), parser.parse_args().like)
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        found = find_cases(folder)
        wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
    assert len(found.cases) == 1 and sum(use.shape[2] for use in found.series) == FILES
    print(f"{FILES:,} files sorted in {wall_s:.1f} s, with {cpu_s:.1f} s of CPU. The target is {TARGET_S} s.")


if __name__ == "__main__":
    main()
