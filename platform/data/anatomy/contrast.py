"""Whether each sequence has the contrast of its name.

A few measures describe each sequence and each pair. The score of a naming is linear in them, and exp(score) is
proportional to its probability: a conditional logit. The given names are compared with the best naming there is.
`python -m benchmarks.contrast` fits the weights. Sequences with other names than these four are not judged.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from omtseg.data.anatomy import contrast_weights
from omtseg.data.anatomy.findings import Finding
from omtseg.data.anatomy.lattice import LEAST_SAMPLES, Lattice, Values, correlation, eroded, percentiles

KNOWN = ("flair", "t1", "t1ce", "t2")
_REMEDY = "Rename the files, or correct the order in --channels. For DICOM, choose the series in a manifest."
_FLAG_LOG_ODDS = 0.5
_CLEAR_LOG_ODDS = 5.0
_CLEAR_LOG_ODDS_OF_FEWER = 8.0  # fewer sequences are more easily misjudged, as in hydrocephalus
_ABSENT_LOG_ODDS = 3.0

Measures = NDArray[np.float64]


def check_contrast(lattice: Lattice, *, certain: bool = True) -> Iterator[Finding]:
    """Without `certain`, as under a bias field that distorts the measures, no evidence is clear."""
    names = tuple(name for name in lattice.names if name in KNOWN)
    if not names or len(lattice.samples) < LEAST_SAMPLES:
        return
    alone, paired = measure_contrast(lattice, [lattice.names.index(name) for name in names])
    scores = {naming: _score(alone, paired, naming) for naming in itertools.permutations(KNOWN, len(names))}
    given = scores[names]
    # To say that a file is a sequence which was not supplied at all takes more evidence than a mix-up does.
    log_odds = {
        naming: score - given - (0 if set(naming) == set(names) else _ABSENT_LOG_ODDS)
        for naming, score in scores.items()
    }
    best = max(log_odds, key=lambda naming: log_odds[naming])
    if log_odds[best] < _FLAG_LOG_ODDS:
        return
    wrong = {name: seen for name, seen in zip(names, best, strict=True) if name != seen}
    if len(wrong) == 2 and set(wrong) == set(wrong.values()):
        reason = f"{' and '.join(wrong)} seem to be swapped"
    else:
        reason = "the sequences seem misnamed: " + ", ".join(
            f"{name} looks like {seen}" for name, seen in wrong.items()
        )
    needed = _CLEAR_LOG_ODDS if len(names) == len(KNOWN) else _CLEAR_LOG_ODDS_OF_FEWER
    clear = certain and set(best) == set(names) and log_odds[best] > needed
    yield Finding(reason, _REMEDY, tuple(wrong), clear)


def _score(alone: Measures, paired: Measures, naming: Sequence[str]) -> float:
    score = sum(measures @ contrast_weights.ALONE[name] for measures, name in zip(alone, naming, strict=True))
    for one, other in itertools.permutations(range(len(naming)), 2):
        score += paired[one, other] @ contrast_weights.PAIRED[naming[one], naming[other]]
    return float(score)


def measure_contrast(lattice: Lattice, channels: Sequence[int]) -> tuple[Measures, Measures]:
    """(C, 10) measures of each sequence and (C, C, 5) of each ordered pair, blind to scale and offset."""
    inner = lattice.brain
    shells = np.zeros(len(lattice.samples))
    for _ in range(round((np.count_nonzero(inner) / 120) ** (1 / 3))):  # to about 2 cm in an adult
        inner = eroded(inner)
        shells += inner.take(lattice.samples)
    values, detail = lattice.values[channels], lattice.detail[channels]
    alone = np.array([_measure_alone(*sequence, shells) for sequence in zip(values, detail, strict=True)])
    ranks = np.array([percentiles(sequence, 25, 60, 90, 99) for sequence in values])
    dark, plain, bright, brightest = (values > ranks[:, rank, None] for rank in range(4))
    dark, plain = ~dark, ~plain
    paired = np.zeros((len(channels), len(channels), 5))
    for one, other in itertools.permutations(range(len(channels)), 2):
        paired[one, other] = (
            correlation(values[one].clip(-1, 1), values[other].clip(-1, 1)),
            correlation(detail[one].clip(-0.5, 0.5), detail[other].clip(-0.5, 0.5)),
            _share(dark[other], bright[one]),  # fluid is bright on T2, and dark on the rest
            _share(plain[other], brightest[one]),  # what takes up contrast is unremarkable on T1
            _share(dark[other], dark[one]),
        )
    return alone, paired


def _measure_alone(values: Values, detail: Values, shells: NDArray[np.float64]) -> list[float]:
    """`shells` counts how many cells under the surface each sample lies."""
    darkest, dark, low, high, bright, brightest = percentiles(values, 1, 10, 25, 75, 97, 99.7)
    troughs, dips, middle, rises, peaks = percentiles(detail, 0.3, 5, 50, 95, 99.7)
    return [
        1.0,
        _log_ratio(dark, 1 + dark),  # white matter is the commonest tissue: the top of T1, and the bottom of T2
        _log_ratio(darkest, low),
        _log_ratio(bright, high),
        _log_ratio(brightest, bright),  # enhancement gives a long bright tail
        _log_ratio(rises - middle, dips - middle),  # sulci are bright on T2 only
        _log_ratio(peaks - middle, rises - middle),  # vessels are bright on T1CE only
        _log_ratio(troughs - middle, dips - middle),
        3 * correlation(values.clip(-0.5, 0.5), shells),  # white matter lies deep
        3 * correlation(values.clip(-0.5, 0.5), np.abs(detail).clip(0, 0.5)),  # and is smooth
    ]


def _log_ratio(one: float, other: float) -> float:
    return float(np.clip(np.log((abs(one) + 1e-3) / (abs(other) + 1e-3)), -2.5, 2.5))


def _share(of: NDArray[np.bool_], among: NDArray[np.bool_]) -> float:
    return int(np.count_nonzero(of & among)) / max(int(np.count_nonzero(among)), 1)
