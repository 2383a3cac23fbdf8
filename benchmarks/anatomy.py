"""False alarms and catch rates of the anatomy checks: `python -m benchmarks.anatomy DATA...`.

Every labelled case is checked as it is, and then with its sequences or its labels permuted.
"""

import argparse
import itertools
from collections import defaultdict

import numpy as np

from omtseg.data import anatomy
from omtseg.data.case import MODALITIES, read_case
from omtseg.data.discovery import find_cases
from omtseg.data.labels import from_depth
from omtseg.errors import InputError

SWAPS = {("flair", "t1ce", "t1", "t2"): "T1 and T1CE swapped", ("t2", "t1", "t1ce", "flair"): "FLAIR and T2 swapped"}
NNUNET_ORDERS = [("t1", "t1ce", "t2", "flair"), ("t2", "flair", "t1", "t1ce")]
LABEL_SWAPS = {
    (2, 1, 3): "oedema and necrosis swapped",
    (1, 3, 2): "necrosis and ET swapped",
    (3, 2, 1): "oedema and ET swapped",
}


def scans_refused(case, names, order):
    """Whether the sequences `order` are refused under `names`."""
    image = case.image[[MODALITIES.index(modality) for modality in order]]
    try:
        anatomy.check_scans(image, case.brain, case.spacing_mm, dict.fromkeys(names, case.name))
    except InputError:
        return True
    return False


def labels_refused(case, order):
    depth = np.array([0, *order], np.uint8)[case.depth]
    try:
        anatomy.check_nesting(depth, case.spacing_mm, case.scheme, case.name)
        image = dict(zip(MODALITIES, case.image, strict=True))
        anatomy.check_enhancement(
            from_depth(depth, case.scheme), image, case.brain, case.spacing_mm, case.scheme, case.name
        )
    except InputError:
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    refused = defaultdict(list)
    for files in (files for data in parser.parse_args().data for files in find_cases(data, trust=True).cases):
        case = read_case(files, with_labels=True)
        for count in range(1, 5):
            for subset in itertools.combinations(MODALITIES, count):
                title = "false alarms: " + ("scans" if count == 4 else "subsets of the sequences")
                refused[title].append(scans_refused(case, subset, subset))
        refused["false alarms: labels"].append(labels_refused(case, (1, 2, 3)))
        for order, title in SWAPS.items():
            refused[title].append(scans_refused(case, MODALITIES, order))
        for order in NNUNET_ORDERS:
            refused["Decathlon and Dataset137 orders confused"].append(scans_refused(case, MODALITIES, order))
        for order, title in LABEL_SWAPS.items():
            refused[title].append(labels_refused(case, order))
        for order in ((2, 3, 1), (3, 1, 2)):
            refused["all three labels rotated"].append(labels_refused(case, order))
    for title, outcomes in refused.items():
        print(f"{title:45} {sum(outcomes):4} of {len(outcomes):4} refused")


if __name__ == "__main__":
    main()
