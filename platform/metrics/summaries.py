"""Summing up the scores of many cases, and comparing models on them. Each region counts the cases that have it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from omtseg.metrics.cases import FAILED, MISSING, NOT_ASSESSED, OK, SPLITS, TRAINED_ON, WORST, CaseScores
from omtseg.metrics.statistics import holm, paired_difference, signed_rank_p, summarise

COMPARED = ("dice", "hd95", "lesion_dice", "lesion_hd95")

# Each model's scores, by its name. The lists hold the same cases and regions in one order.
Models = Mapping[str, Sequence[CaseScores]]


@dataclass(frozen=True, kw_only=True)
class ScoreSummary:
    """A row of summary.csv. The figures are over `cases`: those that are scored, missing or failed.

    `worst_case_mean` is the mean if the cases that were not assessed had the worst score.
    """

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
    sd: float | None = None
    q1: float | None = None
    q3: float | None = None
    split: str
    cases: int
    patients: int
    not_assessed: int
    worst_case_mean: float | None


@dataclass(frozen=True, kw_only=True)
class ScoreComparison:
    """A row of comparison.csv. `low` and `high` bound the difference, and `better` and `worse` count cases."""

    region: str
    metric: str
    mean: float | None = None
    against_mean: float | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    better: int = 0
    worse: int = 0
    cases: int
    rule: str
    p: float | None = None
    p_holm: float | None = None
    not_assessed: int  # by either model, and so left out for both
    against: str
    split: str
    group: str  # empty for all of them


@dataclass(frozen=True)
class Subset:
    """One model's scores on one split, in one group or, with an empty `group`, in all."""

    model: str
    split: str
    group: str
    cases: list[CaseScores]


def summarise_cases(cases: Sequence[CaseScores], split: str) -> list[ScoreSummary]:
    summaries = []
    for region in region_names(cases):
        having = [case for case in cases if region in case.regions]
        statuses, rule = Counter(case.status_of(region) for case in having), rule_names(having)
        counted = [case for case in having if case.counts_in(region)]
        patients, left_out = patients_of(counted), statuses[NOT_ASSESSED]
        owners = patients if (patient_count := len(set(patients))) < len(patients) else None  # None is quicker
        for metric, worst in WORST.items():
            values = [case.score(region, metric) for case in counted]
            summaries.append(
                ScoreSummary(
                    region=region,
                    metric=metric,
                    **(vars(summarise(values, owners)) if values else {}),
                    expected=len(having),
                    scored=statuses[OK],
                    missing=statuses[MISSING],
                    failed=statuses[FAILED],
                    trained_on=statuses[TRAINED_ON],
                    rule=rule,
                    split=split,
                    cases=len(counted),
                    patients=patient_count,
                    not_assessed=left_out,
                    worst_case_mean=float(np.mean(values + [worst] * left_out)) if left_out else None,
                )
            )
    return sorted(summaries, key=lambda summary: list(WORST).index(summary.metric))


def main_split(cases: Sequence[CaseScores]) -> str:
    """Test if there are such cases, else validation. Cases that the model was trained on belong to none."""
    return min((case.split for case in cases if case.status != TRAINED_ON), key=SPLITS.index, default=SPLITS[0])


def unseen_by_all(models: Models) -> Models:
    """Without the cases that any model was trained on, so that all are judged on the same."""
    seen = {case.case for cases in models.values() for case in cases if case.status == TRAINED_ON}
    return {name: [case for case in cases if case.case not in seen] for name, cases in models.items()}


def subsets(models: Models) -> Iterator[Subset]:
    """By split, then by group after all groups together, then by model."""
    first = next(iter(models.values()))
    for split in SPLITS:
        groups = {case.group for case in first if case.split == split}
        for group in sorted(groups | {""} if groups else (), key=lambda group: (group.casefold(), group)):
            for name, cases in models.items():
                chosen = [case for case in cases if case.split == split and group in ("", case.group)]
                yield Subset(name, split, group, chosen)


def compare_models(models: Models) -> list[ScoreComparison]:
    """The first model minus each other one, on the main split and on each of its groups.

    The tests on the whole split are one family for Holm's correction and those within groups another, so that asking
    for groups does not change the former.
    """
    split = main_split(next(iter(models.values())))
    comparisons = []
    for _, in_group in itertools.groupby((s for s in subsets(models) if s.split == split), lambda s: s.group):
        ours, *others = in_group
        for theirs, metric, region in itertools.product(others, COMPARED, region_names(ours.cases)):
            comparisons.append(_compare(ours, theirs, region, metric))
    for within_groups in (False, True):
        family = {at: row.p for at, row in enumerate(comparisons) if bool(row.group) == within_groups}
        tested = {at: p for at, p in family.items() if p is not None}
        for at, adjusted in zip(tested, holm(list(tested.values())), strict=True):
            comparisons[at] = replace(comparisons[at], p_holm=adjusted)
    return comparisons


def _compare(ours: Subset, theirs: Subset, region: str, metric: str) -> ScoreComparison:
    having = [pair for pair in zip(ours.cases, theirs.cases, strict=True) if region in pair[0].regions]
    pairs = [pair for pair in having if all(case.counts_in(region) for case in pair)]
    row = ScoreComparison(
        region=region,
        metric=metric,
        cases=len(pairs),
        rule=rule_names([own for own, _ in having]),
        not_assessed=len(having) - len(pairs),
        against=theirs.model,
        split=ours.split,
        group=ours.group,
    )
    if not pairs:
        return row
    first, second = np.array([[case.score(region, metric) for case in pair] for pair in pairs]).T
    patients = patients_of([own for own, _ in pairs])
    difference = paired_difference(first, second, patients)
    gains = second - first if WORST[metric] else first - second
    return replace(
        row,
        mean=float(first.mean()),
        against_mean=float(second.mean()),
        difference=difference.mean,
        low=difference.low,
        high=difference.high,
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
        p=signed_rank_p(gains, patients),
    )


def difference_rows(models: Models) -> list[dict[str, Any]]:
    """The rows of differences.csv: one for each other model, case and region."""
    (_, first), *others = models.items()
    rows = []
    for name, cases in others:
        for ours, theirs in zip(first, cases, strict=True):
            for region in ours.regions:
                row: dict[str, Any] = {"case": ours.case, "region": region, "rule": ours.rule.name}
                for metric in COMPARED:
                    own, other = (c.score(region, metric) if c.counts_in(region) else None for c in (ours, theirs))
                    difference = None if own is None or other is None else own - other
                    row |= {metric: own, f"against_{metric}": other, f"{metric}_difference": difference}
                row |= {"status": ours.status_of(region), "against_status": theirs.status_of(region)}
                rows.append(row | {"against": name, "split": ours.split})
    return rows


def region_names(cases: Sequence[CaseScores]) -> list[str]:
    """The regions of any case, in the order of the case that has most."""
    fullest_first = sorted(cases, key=lambda case: -len(case.regions))
    return list(dict.fromkeys(region for case in fullest_first for region in case.regions))


def patients_of(cases: Sequence[CaseScores]) -> list[str]:
    return [case.patient or case.case for case in cases]


def rule_names(cases: Sequence[CaseScores]) -> str:
    return " ".join(sorted({case.rule.name for case in cases}))
