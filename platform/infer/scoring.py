"""Scoring one predicted mask against its reference, and summing up many."""

import itertools
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg.data.images.placing import lacks_affine, on_one_grid
from omtseg.data.labels import REGIONS
from omtseg.data.masks import Mask
from omtseg.errors import InputError
from omtseg.metrics.boxes import EMPTY_BOX, bounding_box
from omtseg.metrics.hausdorff import WORST_HD95_MM
from omtseg.metrics.region import score_region
from omtseg.metrics.rules import Rule
from omtseg.metrics.statistics import paired_difference, summarise

Row = dict[str, Any]

OK, MISSING, FAILED, TRAINED_ON = "ok", "missing", "failed", "trained on"
# Each score that is summarised, and the worst value that it can be given.
WORST = {
    "dice": 0.0,
    "hd95": WORST_HD95_MM,
    "sensitivity": 0.0,
    "specificity": 0.0,
    "precision": 0.0,
    "lesion_dice": 0.0,
    "lesion_hd95": WORST_HD95_MM,
}
COMPARED = ("dice", "hd95", "lesion_dice", "lesion_hd95")
SCORE_COLUMNS = (
    *("case", "region", "rule", "dice", "hd95", "sensitivity", "specificity", "lesion_dice", "lesion_hd95"),
    *("lesions_found", "lesions_missed", "lesions_false", "precision", "predicted_ml", "true_ml"),
    *("status", "trained_on", "message"),
)


@dataclass(frozen=True)
class CaseScores:
    """One case's scores by region. `confusion[t, p]` counts voxels of true depth t + 1 and predicted depth p + 1."""

    case: str
    rule: Rule
    status: str
    regions: dict[str, Row]
    message: str = ""
    states_scheme: bool = False
    edited: bool = False  # the prediction, since omtseg wrote it
    confusion: NDArray[np.int64] = field(default_factory=lambda: np.zeros((3, 3), np.int64))

    def rows(self) -> list[Row]:
        """Its rows of scores.csv."""
        about = {"case": self.case, "rule": self.rule.name, "status": self.status, "message": self.message}
        about_all = {**dict.fromkeys(SCORE_COLUMNS, ""), **about, "trained_on": self.status == TRAINED_ON}
        return [{**about_all, "region": region, **scores} for region, scores in self.regions.items()]


def score_case(case: str, predicted: Mask | None, truth: Mask, rule: Rule) -> CaseScores:
    """Score WT, TC and ET. No prediction counts as an empty one. Masks on different grids raise InputError."""
    if predicted is not None:
        predicted, truth = aligned(predicted, truth)
    depth = np.zeros_like(truth.depth) if predicted is None else predicted.depth
    box = bounding_box(depth | truth.depth) or EMPTY_BOX
    counts = np.bincount((truth.depth[box] * np.uint8(4) + depth[box]).ravel(), minlength=16).reshape(4, 4)
    voxel_ml = float(np.prod(truth.spacing_mm)) / 1000
    regions = {
        region: {
            **asdict(score_region(depth > index, truth.depth > index, truth.spacing_mm, rule)),
            "predicted_ml": int(counts[:, index + 1 :].sum()) * voxel_ml,
            "true_ml": int(counts[index + 1 :].sum()) * voxel_ml,
        }
        for index, region in enumerate(REGIONS)
    }
    if predicted is None:
        return CaseScores(case, rule, MISSING, regions, "There is no prediction, so it counts as empty.")
    note = predicted.note or {}
    row = note.get("row")
    status = TRAINED_ON if isinstance(row, dict) and row.get("trained_on") in (True, "True") else OK
    return CaseScores(
        case,
        rule,
        status,
        regions,
        message="The prediction has been changed since omtseg wrote it." if predicted.edited else "",
        states_scheme=predicted.states_scheme,
        edited=predicted.edited,
        confusion=counts[1:, 1:],
    )


def aligned(predicted: Mask, truth: Mask) -> tuple[Mask, Mask]:
    """Both masks on one grid, if one was only cropped, padded or saved with no affine. Otherwise InputError."""
    if lacks_affine(truth.grid, beside=predicted.grid) and np.allclose(truth.affine[:3, :3], predicted.affine[:3, :3]):
        # The reference's origin of zero may be its real one, and the prediction shifted.
        apart_mm = predicted.grid.offset_mm(truth.grid)
        raise InputError(
            f"The grids of {predicted.grid.path} and {truth.grid.path} lie {apart_mm:.1f} mm apart. "
            "If the reference was saved without its affine, copy the scan's header to it."
        )
    predicted_depth, true_depth, grid = on_one_grid(predicted.depth, predicted.grid, truth.depth, truth.grid)
    return replace(predicted, depth=predicted_depth, grid=grid), replace(truth, depth=true_depth, grid=grid)


def failed_case(case: str, rule: Rule, message: str) -> CaseScores:
    """The worst scores, for a case that cannot be scored. Dropping it, or taking it as empty, could raise a mean."""
    return CaseScores(case, rule, FAILED, {region: dict(WORST) for region in REGIONS}, message)


def labels_look_permuted(cases: list[CaseScores]) -> bool:
    """Whether two or more tissues are each mostly predicted as another one, a different one for each.

    A poor model merges tissues. It takes masks in two schemes to exchange them.
    """
    confusion = sum((case.confusion for case in cases), np.zeros((3, 3), np.int64))
    clear = [depth for depth, counts in enumerate(confusion) if counts.max() > 0.6 * counts.sum()]
    read_as = {depth: int(confusion[depth].argmax()) for depth in clear}
    return len(set(read_as.values())) == len(read_as) and sum(a != b for a, b in read_as.items()) >= 2


def summary_rows(cases: list[CaseScores]) -> list[Row]:
    """A row for each score and region. The mean is over the scored, missing and failed cases."""
    counted = [case for case in cases if case.status != TRAINED_ON]
    statuses = Counter(case.status for case in cases)
    about = {
        "expected": len(cases),
        "scored": statuses[OK],
        "missing": statuses[MISSING],
        "failed": statuses[FAILED],
        "trained_on": statuses[TRAINED_ON],
        "rule": _rule_names(cases),
    }
    rows = []
    for metric, region in itertools.product(WORST, REGIONS):
        figures: Row = dict.fromkeys(("mean", "median", "low", "high"))
        if counted:
            figures = asdict(summarise([case.regions[region][metric] for case in counted]))
        rows.append({"region": region, "metric": metric, **figures, **about})
    return rows


def compare(ours: list[CaseScores], theirs: list[CaseScores]) -> tuple[list[Row], list[Row]]:
    """Rows for each score and region, and for each case and region, of ours − theirs.

    Both lists hold the same cases in one order. Cases that either model was trained on are left out.
    """
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if TRAINED_ON not in (a.status, b.status)]
    if not pairs:
        return [], []
    totals = []
    for metric, region in itertools.product(COMPARED, REGIONS):
        first, second = np.array([[case.regions[region][metric] for case in pair] for pair in pairs]).T
        difference = paired_difference(first, second)
        gains = second - first if WORST[metric] else first - second
        totals.append(
            {"region": region, "metric": metric, "mean": float(first.mean()), "against_mean": float(second.mean())}
            | {"difference": difference.mean, "low": difference.low, "high": difference.high}
            | {"better": int((gains > 0).sum()), "worse": int((gains < 0).sum()), "cases": len(pairs)}
            | {"rule": _rule_names(ours)}
        )
    by_case = []
    for (a, b), region in itertools.product(pairs, REGIONS):
        row: Row = {"case": a.case, "region": region, "rule": a.rule.name}
        for metric in COMPARED:
            own, other = a.regions[region][metric], b.regions[region][metric]
            row |= {metric: own, f"against_{metric}": other, f"{metric}_difference": own - other}
        by_case.append(row | {"status": a.status, "against_status": b.status})
    return totals, by_case


def _rule_names(cases: list[CaseScores]) -> str:
    return " ".join(sorted({case.rule.name for case in cases}))
