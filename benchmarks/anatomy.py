"""False alarms, catch rates and CPU time of the checks by anatomy: `python -m benchmarks.anatomy DATA...`.

Every labelled case is checked as it is, and then once with each fault. The sequence, the axis and the wrong order
change from case to case. A fault counts as caught only when a reason names its cause.
"""

import argparse
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from omtseg.config.schemes import SCHEMES, build_task
from omtseg.config.sequences import GLIOMA_SEQUENCES
from omtseg.config.task import CAVITY
from omtseg.data import anatomy
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.errors import InputError

ORDERS = list(itertools.permutations(range(4)))[1:]
SUBSETS = [subset for count in range(1, 4) for subset in itertools.combinations(range(4), count)]
PAIRS = list(itertools.permutations(range(4), 2))
MISNAMED = ("swapped", "misnamed")
LABEL_SWAPS = {
    "oedema and necrosis swapped": (2, 1, 3),
    "necrosis and ET swapped": (1, 3, 2),
    "oedema and ET swapped": (3, 2, 1),
    "all three labels rotated": (2, 3, 1),
}


@dataclass(frozen=True)
class Outcome:
    refused: bool
    reasons: str


def outcome(check, *arguments, **options):
    try:
        return Outcome(False, "; ".join(check(*arguments, **options)))
    except InputError as error:
        return Outcome(True, str(error))


def of_scans(image, spacing_mm, names=GLIOMA_SEQUENCES, **options):
    brain = (image != 0).any(axis=0)
    return outcome(anatomy.check_scans, image, brain, spacing_mm, dict.fromkeys(names, "scan"), **options)


def of_label(case, labels, names=GLIOMA_SEQUENCES, task=None):
    """`labels` are class indices on the file's whole grid."""
    image = {name: case.image[GLIOMA_SEQUENCES.index(name)] for name in names}
    arguments = labels[case.frame.box], image, case.brain, case.spacing_mm
    voxels = np.count_nonzero(labels)
    return outcome(anatomy.check_label, *arguments, task=task or case.task, tumour_voxels=voxels, path="")


def whole_label(case):
    labels = np.zeros(case.frame.grid.shape, np.uint8)
    labels[case.frame.box] = case.labels
    return labels


def added_noise(case, scan, share):
    noise = np.random.default_rng(0).normal(0, share * scan[case.brain].mean(), scan.shape)
    return noise.astype(np.float32) * case.brain


def scan_faults(case, other, turn):
    """Each fault's title, the phrases that name its cause, and its outcome. `turn` chooses among the variations."""
    channel, axis = turn % 4, turn % 3
    name, scan, spacing_mm = GLIOMA_SEQUENCES[channel], case.image[channel], np.array(case.spacing_mm)

    def replaced(volume, at=channel):
        image = case.image.copy()
        # Half of the cases are stripped with one mask after the fault, which hides it from the outline.
        image[at] = volume * case.brain if turn // 4 % 2 else volume
        return of_scans(image, case.spacing_mm)

    misaligned = (f"{name} does not align",)
    for mm in (4, 6, 20):
        shift = np.eye(3)[axis] * mm * (-1) ** (turn // 3) / spacing_mm
        yield f"one sequence shifted by {mm} mm", misaligned, replaced(ndimage.shift(scan, shift, order=0))
    for degrees in (5, 15):
        turned = ndimage.rotate(scan, degrees, (axis, (axis + 1) % 3), reshape=False, order=1)
        yield f"one sequence rotated by {degrees}°", misaligned, replaced(turned)
    unknown = ndimage.shift(dict(other_sequences(case))["a mixture"], np.eye(3)[axis] * 6 / spacing_mm, order=0)
    five = of_scans(np.concatenate([case.image, [unknown * case.brain]]), case.spacing_mm, (*GLIOMA_SEQUENCES, "adc"))
    yield "an unknown fifth sequence shifted by 6 mm", ("adc does not align",), five
    yield "one sequence mirrored", misaligned, replaced(np.flip(scan, axis))
    if other is not None:
        whole = np.zeros(other.frame.grid.shape, np.float32)
        whole[other.frame.box] = other.image[channel]
        yield "one sequence from another patient", misaligned, replaced(whole[case.frame.box])

    along = np.ix_(*(np.linspace(0, 1, size, dtype=np.float32) for size in scan.shape))[axis]
    yield (
        "one sequence lacks a quarter of the brain's length",
        (f"{name} covers only",),
        replaced(scan * (along > 0.25)),
    )
    partial = ndimage.shift(scan * (along > 0.3), 0.4, order=3) * case.brain
    yield "it lacks 30%, and rings there", (f"{name} covers only",), replaced(partial)
    partial = scan * (along > 0.3) + np.abs(added_noise(case, scan, 0.02))
    yield "it lacks 30%, and has noise there", (f"{name} covers only",), replaced(partial)
    yield "all lack a third of it", ("cut off",), of_scans(case.image * (along < 0.67), case.spacing_mm)

    source, target = PAIRS[turn % len(PAIRS)]
    original = case.image[source]
    for title, copy in (
        ("moved by 1 mm on each axis", ndimage.shift(original, 1 / spacing_mm, order=1)),
        ("blurred by 1.5 mm", ndimage.gaussian_filter(original, 1.5 / spacing_mm)),
        ("with 7% noise", original + added_noise(case, original, 0.07)),
    ):
        yield f"a copy as another sequence, {title}", ("nearly the same",), replaced(1.3 * copy * case.brain, target)
    for order in (ORDERS[turn % 23], ORDERS[(turn + 11) % 23]):
        yield "four sequences in a wrong order", MISNAMED, of_scans(case.image[list(order)], case.spacing_mm)
    yield "T1 and T1CE swapped", MISNAMED, of_scans(case.image[[0, 2, 1, 3]], case.spacing_mm)
    subset = SUBSETS[4 + turn % 10]
    names = [GLIOMA_SEQUENCES[index] for index in subset]
    yield "two or three in a wrong order", MISNAMED, of_scans(case.image[np.roll(subset, 1)], case.spacing_mm, names)

    field = np.exp(1.2 * (along - 0.5))
    yield "a threefold bias field in all sequences", ("bias field",), of_scans(case.image * field, case.spacing_mm)
    yield "a threefold bias field in one", ("bias field",), replaced(scan * field)
    for title, factors in (("halved", 0.5), ("doubled", 2), ("halved on one axis", 1 - np.eye(3)[axis] / 2)):
        yield f"the voxel size {title}", ("voxel size",), of_scans(case.image, tuple(spacing_mm * factors))
    for title, factors in (("1.25 mm", 1.25), ("1×1×1.5 mm", 1 + np.eye(3)[axis] / 2)):
        lost = of_scans(case.image, tuple(spacing_mm / factors), size_stated=False)
        yield f"the identity affine for voxels of {title}", ("voxel size",), lost


def label_faults(case, other):
    labels, misfit = whole_label(case), ("does not fit",)
    for axis, direction in enumerate(("left to right", "front to back", "top to bottom")):
        yield f"the label mirrored {direction}", misfit, of_label(case, np.flip(labels, axis))
    if other is not None:
        yield "another patient's label", misfit, of_label(case, whole_label(other))
    for title, order in LABEL_SWAPS.items():
        yield title, ("contradicts",), of_label(case, np.array([0, *order], np.uint8)[labels])


def other_sequences(case):
    """Stand-ins for a sequence that omtseg does not know."""
    flair, t1, _, t2 = (scan / np.percentile(scan[case.brain], 95) for scan in case.image)
    smooth = ndimage.gaussian_filter(added_noise(case, t2, 1), 6 / np.array(case.spacing_mm))
    yield "an inverted T2", np.maximum(1 - t2, 0)
    yield "a mixture", np.abs(flair - t1) + 0.3 * t2**2
    yield "an unrelated map", np.exp(0.5 * smooth / smooth[case.brain].std())


def clean(case):
    """The case with other sequences and tasks. Any reason is a false alarm, unless the case itself has one."""
    labels = whole_label(case)
    for subset in SUBSETS:
        names = [GLIOMA_SEQUENCES[index] for index in subset]
        yield "clean: subsets of the sequences", ("",), of_scans(case.image[list(subset)], case.spacing_mm, names)
        yield "clean: labels with those subsets", ("",), of_label(case, labels, names)
    yield "clean: T1CE alone", ("",), of_scans(case.image[2:3], case.spacing_mm, ["t1ce"])
    yield "clean: the identity affine", ("",), of_scans(case.image, case.spacing_mm, size_stated=False)
    for title, scan in other_sequences(case):
        image, names = np.concatenate([case.image, [scan * case.brain]]), (*GLIOMA_SEQUENCES, "adc")
        yield f"clean: {title} as a fifth sequence", ("",), of_scans(image, case.spacing_mm, names)
        yield f"clean: {title} beside T1CE", ("",), of_scans(image[2::2], case.spacing_mm, names[2::2])
    for title, task, mask in (
        ("whole tumour as binary", SCHEMES["binary"], labels > 0),
        ("core as binary", SCHEMES["binary"], labels > 1),
        ("core as a cavity", build_task("cavity", {CAVITY: 1}), labels > 1),
    ):
        yield f"clean: {title}", ("",), of_label(case, mask.astype(np.uint8), task=task)
        yield f"clean: {title}, T1CE alone", ("",), of_label(case, mask.astype(np.uint8), ["t1ce"], task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--clean-only", action="store_true", help="only check the cases as they are")
    parser.add_argument("--no-faults", action="store_true", help="only add other sequences and tasks")
    arguments = parser.parse_args()
    counts, seconds, previous = defaultdict(Counter), [], None
    for turn, files in enumerate(files for data in arguments.data for files in find_cases(data, trust=True).cases):
        case = read_case(files, with_labels=True)
        labels, start = whole_label(case), time.process_time()
        scans = outcome(anatomy.check_scans, case.image, case.brain, case.spacing_mm, files.scans)
        middle, label = time.process_time(), of_label(case, labels)
        seconds.append((middle - start, time.process_time() - middle))
        if scans.reasons or label.reasons:
            print(f"{case.name}: {scans.reasons} {label.reasons}")
        results = [("clean: scans", ("",), scans), ("clean: labels", ("",), label)]
        if not arguments.clean_only:
            results += clean(case)
        if not (arguments.clean_only or arguments.no_faults):
            other = previous if previous and previous.frame.grid.shape == case.frame.grid.shape else None
            results += [*scan_faults(case, other, turn), *label_faults(case, other)]
        for title, phrases, result in results:
            named = bool(result.reasons) and any(phrase in result.reasons for phrase in phrases)
            counts[title].update(
                tried=1,
                refused=named and result.refused,
                flagged=named and not result.refused,
                silent=not result.reasons,
            )
        previous = case
    print(f"\n{'':60}{'tried':>8}{'refused':>8}{'flagged':>8}{'silent':>8}")
    for title, count in counts.items():
        print(f"{title:60}" + "".join(f"{count[column]:8}" for column in ("tried", "refused", "flagged", "silent")))
    for title, spent in zip(("scans", "label"), np.transpose(seconds), strict=True):
        print(f"CPU seconds a case for the {title}: mean {spent.mean():.3f}, most {spent.max():.3f}")


if __name__ == "__main__":
    main()
