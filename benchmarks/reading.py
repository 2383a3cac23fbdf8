"""CPU time to read a case, against plain nibabel: `python -m benchmarks.reading DATA`.

`read_case` includes reorienting, cropping, converting to float32 and every check. nibabel only loads the four arrays:
as stored (`np.asanyarray(image.dataobj)`), and as floats (`image.get_fdata()`). Each figure is the best of the repeats.

With `--fine MODEL`, it instead interpolates the first case to `--size-mm`, over its whole field of view, and measures
`omtseg predict` on that in one process: CPU seconds, peak memory, and the volumes beside those of the original.
"""

import argparse
import csv
import gzip
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.measuring import best_seconds
from omtseg.data import images
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.images.resolution import interpolated

TARGET_RATIO = 1 / 3


def measure(files, repeats):
    case = read_case(files)
    tasks = (
        lambda: read_case(files),
        lambda: [np.asanyarray(nibabel.load(path).dataobj) for path in files.scan_paths],
        lambda: [nibabel.load(path).get_fdata() for path in files.scan_paths],
        lambda: case.frame.encode(case.brain, {}),
    )
    return [best_seconds(task, repeats) for task in tasks]


def write_finer(source, target, size_mm, dtype):
    """Plane by plane, so that this process stays smaller than the one that it measures."""
    scan = nibabel.load(source)
    volume = scan.get_fdata(dtype=np.float32).T
    steps = size_mm / np.array(scan.header.get_zooms())
    rows, columns, slices = (np.arange(round(size / step)) * step for size, step in zip(scan.shape, steps, strict=True))
    header = nibabel.Nifti1Header()
    header.set_data_shape((len(rows), len(columns), len(slices)))
    header.set_data_dtype(dtype)
    header.set_qform(scan.affine * [*steps, 1], "scanner")
    with gzip.open(target, "wb", compresslevel=1) as file:
        header.write_to(file)
        for position in slices:
            plane = interpolated(interpolated(interpolated(volume, position[None], 0)[0], rows, 1), columns, 0)
            file.write((plane if dtype == "float32" else plane.round()).astype(dtype).tobytes())


def show_prediction(name, model, data, out, options):
    command = [sys.executable, "-m", "omtseg", "predict", model, data, out, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMTSEG_NO_RAY": "1"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("omtseg predict failed.")
    with open(Path(out, "cases.csv"), encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    volumes = ", ".join(f"{region.upper()} {row[f'{region}_ml']} mL" for region in ("wt", "tc", "et"))
    print(f"{name:20}{usage.ru_utime + usage.ru_stime:6.1f} CPU seconds{peak_gb:6.2f} GB  {volumes}", flush=True)


def measure_fine(files, arguments):
    options = ["--probabilities"] if arguments.probabilities else []
    with tempfile.TemporaryDirectory() as folder:
        original, fine = Path(folder, "original"), Path(folder, "fine")
        original.mkdir()
        fine.mkdir()
        for modality, path in files.scans.items():
            (original / Path(path).name).symlink_to(path)
            write_finer(path, fine / f"{modality}.nii.gz", arguments.size_mm, arguments.dtype)
        show_prediction("original", arguments.fine, original, Path(folder, "a"), options)
        show_prediction(f"{arguments.size_mm} mm {arguments.dtype}", arguments.fine, fine, Path(folder, "b"), options)
        paths = [str(path) for path in fine.iterdir()]
        unpacking = best_seconds(lambda: [images.read(path).stored.shape for path in paths], 1)
        print(f"Unpacking its files alone takes {unpacking:.1f} CPU seconds.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fine", metavar="MODEL")
    parser.add_argument("--size-mm", type=float, default=0.3)
    parser.add_argument("--dtype", choices=("int16", "float32"), default="float32")
    parser.add_argument("--probabilities", action="store_true")
    arguments = parser.parse_args()
    if arguments.fine:
        measure_fine(find_cases(arguments.data).cases[0], arguments)
        return
    print(f"{'CPU seconds':24}{'read_case':>12}{'as stored':>12}{'get_fdata':>12}{'write mask':>12}")
    rows = {files.name: measure(files, arguments.repeats) for files in find_cases(arguments.data).cases}
    rows["mean"] = ours, stored, floats, _ = np.mean(list(rows.values()), axis=0)
    for name, row in rows.items():
        print(f"{name:24}" + "".join(f"{seconds:12.3f}" for seconds in row))
    print(f"read_case takes {ours / stored:.2f} of nibabel as stored, {ours / floats:.2f} of get_fdata")
    print(f"target: {TARGET_RATIO:.2f} of nibabel as stored, {'met' if ours <= TARGET_RATIO * stored else 'missed'}")


if __name__ == "__main__":
    main()
