"""Score a run's models on its validation and test cases, on the scans' own grids, with voting and clean-up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from omtseg import storage
from omtseg.cluster.fanout import explain
from omtseg.config.schemes import task_key
from omtseg.config.settings import Settings
from omtseg.config.task import Task
from omtseg.data.case import Case, relabelled
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import by_region, in_region
from omtseg.errors import Failure
from omtseg.infer.result import Segmentation
from omtseg.metrics.overlap import Overlap
from omtseg.models.saved import ModelDescription, Scores
from omtseg.report import figure_name
from omtseg.report.progress import say
from omtseg.runs.cases.checking import CheckedCase
from omtseg.runs.publishing import assemble
from omtseg.runs.segmenting import Row, Segmenting, picture_of
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import OutputFolder


@dataclass(frozen=True)
class HeldOutScore:
    case: str
    dice: dict[str, float]  # by region
    doubt: float | None = None
    failure: str | None = None  # why the case could not be scored. It then has Dice 0, so that it flatters no mean
    dice_before: dict[str, float] = field(default_factory=dict)  # of the model that was fine-tuned

    def row(self, fold: int | None, split: str) -> Row:
        """Its line of validation.csv."""
        row: Row = {"case": self.case, "fold": fold, "split": split}
        row |= {f"dice_{region}": dice for region, dice in self.dice.items()}
        row |= {"doubt": self.doubt} if self.failure is None else {"status": "failed", "message": self.failure}
        return row | {f"before_dice_{region}": dice for region, dice in self.dice_before.items()}


@dataclass(frozen=True)
class _Scoring(Segmenting):
    task: Task  # of the references. The model is scored on the regions that it shares with it
    figures: str | None

    def wants_probabilities(self) -> bool:
        return False

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        return relabelled(self.read_case(files, with_labels=True), self.task), None

    def end(self, result: Segmentation, carried: Any) -> Row:
        case = result.case
        assert case.labels is not None
        if self.figures:
            try:
                OutputFolder(self.figures).write(figure_name(case.name), picture_of(result, truth=case.labels))
            except storage.StorageError:
                raise
            except Exception as error:  # the scores stand without their picture
                say(f"{case.name} has no picture: {explain(error)}")
        row: Row = {"case": case.name}
        true_voxels = by_region(case.class_voxels, self.task)  # of the whole label, with any of it outside the crop
        for region, predicted in self.task.shared_regions(result.task).items():
            masks = (
                in_region(result.labels, result.task.indices(predicted)),
                in_region(case.labels, self.task.indices(region)),
            )
            row[f"dice_{region}"] = round(replace(Overlap.of(*masks), true=true_voxels[region]).dice, 4)
        return row | {"doubt": result.row["doubt"]}


def score_held_out(
    study: Study, settings: Settings, folds: Sequence[Fold], *, with_test: bool
) -> tuple[dict[str, Scores], list[Failure]]:
    """Write validation.csv, and return the mean scores by split and the cases that could not be scored.

    Each fold is scored on its own validation cases, and all of them together on the test cases.
    """
    parts = [("validation", fold.number, [fold], study.validation(fold.number)) for fold in folds]
    if with_test:
        parts.append(("test", None, list(folds), study.test()))
    rows: list[Row] = []
    by_split: dict[str, list[HeldOutScore]] = {}
    for split, number, voters, cases in parts:
        if cases:
            scored = _with_scores_before(study, settings, cases, score_folds(study, settings, voters, cases))
            by_split.setdefault(split, []).extend(scored)
            rows += [score.row(number, split) for score in scored]
    if rows:
        study.run.outputs.write_csv("validation.csv", rows)
    means = {}
    for split, scored in by_split.items():
        if scored[0].dice_before:
            means[f"{split} before fine-tuning"] = mean_scores([score.dice_before for score in scored])
        means[split] = mean_scores([score.dice for score in scored])
    return means, failures_among([score for scored in by_split.values() for score in scored])


def score_folds(
    study: Study, settings: Settings, folds: Sequence[Fold], cases: Sequence[CheckedCase], *, figures: bool = True
) -> list[HeldOutScore]:
    """The scores of the model that averages `folds`."""
    description, data = assemble(study, settings, folds)
    return _score_model(study, study.run.path("cache", "models"), description, cases, weights=data, figures=figures)


def mean_scores(dice_by_case: Sequence[dict[str, float]]) -> Scores:
    means = {region: round(fmean(dice[region] for dice in dice_by_case), 4) for region in dice_by_case[0]}
    return Scores(cases=len(dice_by_case), dice=means)


def failures_among(scores: Sequence[HeldOutScore]) -> list[Failure]:
    return [Failure(case=score.case, message=score.failure) for score in scores if score.failure is not None]


def _with_scores_before(
    study: Study, settings: Settings, cases: Sequence[CheckedCase], scores: list[HeldOutScore]
) -> list[HeldOutScore]:
    """Add the scores of the model that is fine-tuned, if it can be run on these cases."""
    if study.init is None:
        return scores
    start = study.init.description
    if not (set(start.task.sequences) <= set(study.task.sequences) and study.task.shared_regions(start.task)):
        return scores
    start = start.model_copy(update={"settings": start.settings.model_copy(update={"train": settings.train})})
    before = _score_model(study, study.init.folder, start, cases, weights=None, figures=False)
    return [replace(score, dice_before=old.dice) for score, old in zip(scores, before, strict=True)]


def _score_model(
    study: Study,
    folder: str,
    model: ModelDescription,
    cases: Sequence[CheckedCase],
    *,
    weights: bytes | None,
    figures: bool,
) -> list[HeldOutScore]:
    """Score a model once; later calls read the result. `weights` is its file, if that is not yet in `folder`."""
    run, task = study.run, task_key(study.task)
    key = key_of(model.id, [(case.files.name, case.key) for case in cases], figures, *([task] if task else []))
    rows: list[Row] | None = run.read_rebuildable("scores", f"{key}.json")
    if rows is None or (figures and any(run.outputs.is_damaged(figure_name(case.files.name)) for case in cases)):
        if weights is not None:
            storage.write_bytes(storage.join(folder, model.weights), weights)
        job = _Scoring(
            model=folder,
            description=model,
            device=model.settings.train.device,
            written=model.task,
            task=study.task,
            figures=run.folder if figures else None,
        )
        rows = sorted(job.rows([case.files for case in cases], "Scoring"), key=lambda row: row["case"])
        if not any(row.get("status") == "failed" for row in rows):  # otherwise the next run tries again
            storage.write_json(run.path("scores", f"{key}.json"), rows)
    regions = study.task.shared_regions(model.task)
    return [
        HeldOutScore(
            case=row["case"],
            dice={region: row.get(f"dice_{region}", 0.0) for region in regions},
            doubt=row.get("doubt"),
            failure=row.get("message"),
        )
        for row in rows
    ]
