"""CPU time to read a case, against plain nibabel: `python -m benchmarks.reading DATA`.

`read_case` includes reorienting, cropping, converting to float32 and every check. nibabel only loads the four arrays:
as stored (`np.asanyarray(image.dataobj)`), and as floats (`image.get_fdata()`). Each figure is the best of the repeats.
"""

import argparse

import nibabel
import numpy as np

from benchmarks.measuring import best_seconds
from omtseg.data.case import read_case
from omtseg.data.discovery import find_cases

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'CPU seconds':24}{'read_case':>12}{'as stored':>12}{'get_fdata':>12}{'write mask':>12}")
    rows = {files.name: measure(files, arguments.repeats) for files in find_cases(arguments.data).cases}
    rows["mean"] = ours, stored, floats, _ = np.mean(list(rows.values()), axis=0)
    for name, row in rows.items():
        print(f"{name:24}" + "".join(f"{seconds:12.3f}" for seconds in row))
    print(f"read_case takes {ours / stored:.2f} of nibabel as stored, {ours / floats:.2f} of get_fdata")
    print(f"target: {TARGET_RATIO:.2f} of nibabel as stored, {'met' if ours <= TARGET_RATIO * stored else 'missed'}")


if __name__ == "__main__":
    main()
