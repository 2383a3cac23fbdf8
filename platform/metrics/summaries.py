"""Summing up the scores of many cases, and comparing two sets of them. Each region counts the cases that have it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from omtseg.metrics.cases import FAILED, MISSING, OK, TRAINED_ON, WORST, CaseScores
from omtseg.metrics.statistics import paired_difference, summarise

COMPARED = ("dice", "hd95", "lesion_dice", "lesion_hd95")

Pair = tuple[CaseScores, CaseScores]


@dataclass(frozen=True, kw_only=True)
class ScoreSummary:
    """A row of summary.csv. The figures are over the scored, missing and failed cases."""

    region: str
    metric: str
    mean: float | None = None
    median: float | None = None
    low: float | None = None
    high: float | None = None
    expected: int
    scored: int
    missing: int
    failed: int
    trained_on: int
    rule: str


@dataclass(frozen=True, kw_only=True)
class ScoreComparison:
    """A row of comparison.csv. `low` and `high` bound the difference, and `better` and `worse` count cases."""

    region: str
    metric: str
    mean: float
    against_mean: float
    difference: float
    low: float | None
    high: float | None
    better: int
    worse: int
    cases: int
    rule: str


def summarise_cases(cases: Sequence[CaseScores]) -> list[ScoreSummary]:
    summaries = []
    for region in region_names(cases):
        having = [case for case in cases if region in case.regions]
        statuses, rule = Counter(case.status for case in having), _rule_names(having)
        unseen = [case for case in having if case.status != TRAINED_ON]
        summaries += [
            ScoreSummary(
                region=region,
                metric=metric,
                **(vars(summarise([case.score(region, metric) for case in unseen])) if unseen else {}),
                expected=len(having),
                scored=statuses[OK],
                missing=statuses[MISSING],
                failed=statuses[FAILED],
                trained_on=statuses[TRAINED_ON],
                rule=rule,
            )
            for metric in WORST
        ]
    return sorted(summaries, key=lambda summary: list(WORST).index(summary.metric))


def unseen_pairs(ours: Sequence[CaseScores], theirs: Sequence[CaseScores]) -> list[Pair]:
    """The cases that neither model was trained on. Both lists hold the same cases and regions in one order."""
    return [
        (own, other) for own, other in zip(ours, theirs, strict=True) if TRAINED_ON not in (own.status, other.status)
    ]


def compare_cases(pairs: Sequence[Pair]) -> list[ScoreComparison]:
    """The first of each pair minus the second, for each score and region."""
    comparisons = []
    for metric, region in itertools.product(COMPARED, region_names([own for own, _ in pairs])):
        having = [pair for pair in pairs if region in pair[0].regions]
        first, second = np.array([[case.score(region, metric) for case in pair] for pair in having]).T
        difference = paired_difference(first, second)
        gains = second - first if WORST[metric] else first - second
        comparisons.append(
            ScoreComparison(
                region=region,
                metric=metric,
                mean=float(first.mean()),
                against_mean=float(second.mean()),
                difference=difference.mean,
                low=difference.low,
                high=difference.high,
                better=int((gains > 0).sum()),
                worse=int((gains < 0).sum()),
                cases=len(having),
                rule=_rule_names([own for own, _ in having]),
            )
        )
    return comparisons


def difference_rows(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    """The rows of differences.csv: one for each case and region."""
    rows = []
    for ours, theirs in pairs:
        for region in ours.regions:
            row: dict[str, Any] = {"case": ours.case, "region": region, "rule": ours.rule.name}
            for metric in COMPARED:
                own, other = ours.score(region, metric), theirs.score(region, metric)
                row |= {metric: own, f"against_{metric}": other, f"{metric}_difference": own - other}
            rows.append(row | {"status": ours.status, "against_status": theirs.status})
    return rows


def region_names(cases: Sequence[CaseScores]) -> list[str]:
    """The regions of any case, in the order of the case that has most."""
    fullest_first = sorted(cases, key=lambda case: -len(case.regions))
    return list(dict.fromkeys(region for case in fullest_first for region in case.regions))


def _rule_names(cases: Sequence[CaseScores]) -> str:
    return " ".join(sorted({case.rule.name for case in cases}))
