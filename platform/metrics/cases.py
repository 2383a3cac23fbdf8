"""The scores of one case in every region, and what its masks say about their label schemes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from omtseg.metrics.rules import WORST_HD95_MM, Rule

OK, MISSING, FAILED, TRAINED_ON, NOT_ASSESSED = "ok", "missing", "failed", "trained on", "not assessed"
# From the split that says most about new patients to the one that says least.
SPLITS = TEST, VALIDATION, TRAIN = "test", "validation", "train"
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

# Voxels by their true and their predicted class's name.
Confusion = Counter[tuple[str, str]]


@dataclass(frozen=True)
class RegionScores:
    """Whole-region and lesion-wise scores. Distances are in mm."""

    dice: float
    hd95: float
    sensitivity: float
    specificity: float
    lesion_dice: float
    lesion_hd95: float
    lesions_found: int
    lesions_missed: int
    lesions_false: int
    precision: float


@dataclass(frozen=True)
class MeasuredRegion(RegionScores):
    predicted_ml: float
    true_ml: float


_BLANK: dict[str, Any] = dict.fromkeys(column.name for column in fields(MeasuredRegion))


@dataclass(frozen=True)
class CaseScores:
    """One case's scores by region. Those of a failed case are None, and count as the worst.

    The regions in `not_assessed` are those that the model declined to judge, for want of a sequence. Their scores say
    nothing: an empty region scores 1 wherever the reference happens to be empty too.
    """

    case: str
    rule: Rule
    status: str
    regions: dict[str, MeasuredRegion | None]
    message: str = ""
    confusion: Confusion = field(default_factory=Counter)
    not_assessed: frozenset[str] = frozenset()
    reference_moved: bool = False  # with the scan that it was drawn on, to the mask's grid
    split: str = TEST
    patient: str = ""  # unknown, so the case counts as a patient of its own
    group: str = ""  # such as its site

    def status_of(self, region: str) -> str:
        return NOT_ASSESSED if self.status == OK and region in self.not_assessed else self.status

    def counts_in(self, region: str) -> bool:
        """Whether a region's scores enter the statistics."""
        return region in self.regions and self.status_of(region) not in (TRAINED_ON, NOT_ASSESSED)

    def cells(self, region: str) -> dict[str, Any]:
        """Each measure of a region, as the tables show it."""
        measured = self.regions[region]
        if measured is None:
            return _BLANK | WORST
        return _BLANK | {"true_ml": measured.true_ml} if region in self.not_assessed else vars(measured).copy()

    def score(self, region: str, metric: str) -> float:
        measured = self.regions[region]
        return float(getattr(measured, metric)) if measured else WORST[metric]

    def on_regions(self, regions: Iterable[str]) -> "CaseScores":
        """The same scores for these regions only. A failed case takes on any region."""
        if self.status == FAILED:
            return replace(self, regions=dict.fromkeys(regions))
        return replace(self, regions={region: self.regions[region] for region in regions})

    def rows(self) -> list[dict[str, Any]]:
        """Its rows of scores.csv."""
        about = {"trained_on": self.status == TRAINED_ON, "message": self.message, "split": self.split}
        return [
            {"case": self.case, "region": region, "rule": self.rule.name}
            | self.cells(region)
            | {"status": self.status_of(region)}
            | about
            | ({"group": self.group} if self.group else {})
            for region in self.regions
        ]


def labels_look_permuted(cases: Iterable[CaseScores]) -> bool:
    """Whether two or more classes are each mostly predicted as another one, a different one for each.

    A poor model merges classes. It takes masks in two schemes to exchange them.
    """
    confusion: Confusion = sum((case.confusion for case in cases), Counter())
    true_voxels: Counter[str] = Counter()
    for (true, _), voxels in confusion.items():
        true_voxels[true] += voxels
    read_as = {true: found for (true, found), voxels in confusion.items() if voxels > 0.6 * true_voxels[true]}
    return len(set(read_as.values())) == len(read_as) and sum(true != found for true, found in read_as.items()) >= 2
