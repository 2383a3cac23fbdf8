"""Fit the weights that tell the four sequences apart: `python -m benchmarks.contrast DATA [--write]`.

It prints the log odds of wrong namings, cross-validated by patient. `--write` replaces the weights in the source.
Phantoms, thick slices and bias fields are mixed in, so that the weights lean on no one scanner.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from scipy import ndimage, optimize, special

from omtseg.data.anatomy import contrast_weights
from omtseg.data.anatomy.contrast import KNOWN, measure_contrast
from omtseg.data.anatomy.lattice import Lattice
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import make_phantom

PAIRS = list(itertools.permutations(KNOWN, 2))
SUBSETS = [subset for count in range(1, 5) for subset in itertools.combinations(range(4), count)]
PENALTY = 3e-4
FOLDS = 5
HEADER = '''"""The weights of the measures in contrast.py, written by `python -m benchmarks.contrast`."""'''


def measure(image, brain, spacing_mm):
    return measure_contrast(Lattice.of(KNOWN, image, brain, spacing_mm), range(4))


def variants(case, rng):
    """The case's measures as it is, without its tumour, and with thick slices and a bias field."""
    yield measure(case.image, case.brain, case.spacing_mm)
    yield measure(case.image * (case.labels == 0), case.brain, case.spacing_mm)
    axes = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in case.brain.shape))
    image = ndimage.uniform_filter1d(case.image, 3, axis=rng.integers(1, 4)) * case.brain
    for channel in image:
        channel *= np.exp(sum(axis * np.float32(rng.normal(0, 0.08)) for axis in axes))
    yield measure(image, case.brain, case.spacing_mm)


def phantom_measures(seed):
    shape, voxel_mm = (((48, 56, 48), 3), ((30, 34, 28), 5), ((24, 28, 24), 6), ((72, 84, 72), 2))[seed % 4]
    phantom = make_phantom(10_000 + seed, shape, (voxel_mm,) * 3, tumour=seed % 3 > 0, enhancing=seed % 3 > 1)
    return measure(phantom.image, phantom.image[0] > 0, (voxel_mm,) * 3)


def design(alone, paired, subset):
    """(scans, namings, weights): what multiplies each weight in each naming of `subset`, the right one first."""
    right = tuple(KNOWN[channel] for channel in subset)
    namings = sorted(itertools.permutations(KNOWN, len(subset)), key=lambda naming: naming != right)
    of_alone = np.zeros((len(alone), len(namings), len(KNOWN), alone.shape[-1]))
    of_paired = np.zeros((len(alone), len(namings), len(PAIRS), paired.shape[-1]))
    for row, naming in enumerate(namings):
        named = list(zip(subset, naming, strict=True))
        for channel, name in named:
            of_alone[:, row, KNOWN.index(name)] = alone[:, channel]
        for (one, first), (other, second) in itertools.permutations(named, 2):
            of_paired[:, row, PAIRS.index((first, second))] = paired[:, one, other]
    return np.concatenate([part.reshape(*part.shape[:2], -1) for part in (of_alone, of_paired)], axis=2)


def fit(designs):
    def loss(weights):
        total, gradient = PENALTY * weights @ weights / 2, PENALTY * weights
        for terms in designs:
            logs = special.log_softmax(terms @ weights, axis=1)
            errors = np.exp(logs)
            errors[:, 0] -= 1
            total -= logs[:, 0].mean() / len(designs)
            gradient += errors.ravel() @ terms.reshape(errors.size, -1) / len(terms) / len(designs)
        return total, gradient

    return optimize.minimize(loss, np.zeros(designs[0].shape[-1]), jac=True, method="L-BFGS-B", tol=1e-6).x


def source(weights, alone_measures):
    def table(name, keys, rows):
        lines = (f"    {key!r}: {tuple(row.round(2).tolist())},\n" for key, row in zip(keys, rows, strict=True))
        return f"\n{name} = {{\n{''.join(lines)}}}\n".replace("'", '"')

    alone, paired = np.split(weights, [len(KNOWN) * alone_measures])
    tables = (
        table("ALONE", KNOWN, alone.reshape(len(KNOWN), -1)),
        table("PAIRED", PAIRS, paired.reshape(len(PAIRS), -1)),
    )
    return f"{HEADER}\n{''.join(tables)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    measures, patients, as_given = [], [], []
    for patient, files in enumerate(find_cases(arguments.data, trust=True).cases):
        for variant, measured in enumerate(variants(read_case(files, with_labels=True), rng)):
            measures.append(measured)
            patients.append(patient)
            as_given.append(variant == 0)
    for seed in range(48):
        measures.append(phantom_measures(seed))
        patients.append(seed)
        as_given.append(False)
    alone, paired = (np.array(part) for part in zip(*measures, strict=True))
    designs = [design(alone, paired, subset) for subset in SUBSETS]

    folds, margins = np.array(patients) % FOLDS, np.zeros((len(SUBSETS), len(measures)))
    for fold in range(FOLDS):
        weights = fit([terms[folds != fold] for terms in designs])
        for margin, terms in zip(margins, designs, strict=True):
            scores = terms[folds == fold] @ weights
            margin[folds == fold] = scores[:, 0] - scores[:, 1:].max(axis=1)
    print("The log odds of the right naming against the best wrong one: the five least, and the median")
    for subset, margin in zip(SUBSETS, margins[:, as_given], strict=True):
        print(f"{' '.join(KNOWN[c] for c in subset):18}", np.sort(margin)[:5].round(1), np.median(margin).round(1))
    if arguments.write:
        Path(contrast_weights.__file__).write_text(source(fit(designs), alone.shape[-1]))


if __name__ == "__main__":
    main()
