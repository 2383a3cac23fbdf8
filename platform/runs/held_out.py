"""Segment a run's validation and test cases, keep their masks, and score them just as `evaluate` would."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from omtseg import storage
from omtseg.cluster.fanout import explain
from omtseg.config.schemes import task_key
from omtseg.config.settings import Settings
from omtseg.config.task import Task
from omtseg.data import images
from omtseg.data.case import Case, relabelled
from omtseg.data.find.files import CaseFiles
from omtseg.data.images.frame import Grid
from omtseg.data.images.placing import lacks_affine
from omtseg.data.labels import in_task
from omtseg.data.masks import Mask, mask_of
from omtseg.data.moved_reference import on_grid_of
from omtseg.errors import Failure
from omtseg.evaluation.cohort import HELD_OUT, HELD_OUT_TABLE
from omtseg.evaluation.mask_pair import MaskPair, was_moved
from omtseg.evaluation.results import remove_outdated, scoring_methods, write_methods, write_results
from omtseg.infer.result import Segmentation
from omtseg.metrics.cases import FAILED, OK, TEST, VALIDATION, CaseScores, MeasuredRegion
from omtseg.metrics.rules import rule_for_case
from omtseg.models.saved import ModelDescription, Scores
from omtseg.report import figure_name
from omtseg.report.progress import say
from omtseg.runs.cases.checking import CheckedCase
from omtseg.runs.folder import Run
from omtseg.runs.methods import chose_starting_model, training_methods
from omtseg.runs.publishing import assemble
from omtseg.runs.segmenting import Row, Segmenting, picture_of
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import OutputFolder, short_hash

_SCORES_VERSION = 2  # of the rows in RUN/scores. The first held Dice alone


@dataclass(frozen=True)
class HeldOutScore:
    scores: CaseScores  # a case that failed has the worst, so that it flatters no mean
    doubt: float | None = None
    dice_before: dict[str, float] = field(default_factory=dict)  # of the model that was fine-tuned

    @property
    def dice(self) -> dict[str, float]:
        """For each region that was assessed."""
        assessed = (region for region in self.scores.regions if region not in self.scores.not_assessed)
        return {region: round(self.scores.score(region, "dice"), 4) for region in assessed}

    def row(self, fold: int | None) -> Row:
        """Its line of validation.csv."""
        scores = self.scores
        row: Row = {"case": scores.case, "fold": fold, "split": scores.split}
        row |= {f"dice_{region}": self.dice.get(region) for region in scores.regions}
        row |= {"status": FAILED, "message": scores.message} if scores.status == FAILED else {"doubt": self.doubt}
        row |= {f"before_dice_{region}": dice for region, dice in self.dice_before.items()}
        cells = {region: scores.cells(region) for region in scores.regions}
        for measure in next(iter(cells.values())):
            for region, values in cells.items():
                row.setdefault(f"{measure}_{region}", values[measure] and round(values[measure], 6))
        if scores.not_assessed:
            row["not_assessed"] = ", ".join(region for region in scores.regions if region in scores.not_assessed)
        return row | {"patient": scores.patient}


@dataclass(frozen=True)
class _Scoring(Segmenting):
    task: Task  # of the references. The model is scored on the regions that it shares with it
    out: str | None  # the run in which to keep each case's mask and picture

    def wants_probabilities(self) -> bool:
        return False

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        return self.read_case(files, with_labels=True), files

    def end(self, result: Segmentation, carried: Any) -> Row:
        name = result.case.name
        del result.row["seconds"]  # so that a run writes the same files every time
        predicted = Mask(result.grid_labels, result.grid, result.task, note={"row": result.row})
        truth = self._reference(carried, result.case)
        placed = on_grid_of(result.case, truth)
        scores = MaskPair.of(predicted, placed).scores(name, rule_for_case(name))
        row: Row = {"case": name, "doubt": result.row["doubt"], "not_assessed": sorted(scores.not_assessed)}
        row["regions"] = {region: measured and asdict(measured) for region, measured in scores.regions.items()}
        row["reference_moved"] = was_moved(truth, placed)
        if self.out:
            outputs, mask = OutputFolder(self.out), result.encode({})
            outputs.write(mask_name(name), mask)
            row["mask"] = short_hash(mask)
            try:
                outputs.write(figure_name(name), picture_of(result, truth=relabelled(result.case, self.task).labels))
            except storage.StorageError:
                raise
            except Exception as error:  # the scores stand without their picture
                say(f"{name} has no picture: {explain(error)}")
        return row

    def _reference(self, files: CaseFiles, case: Case) -> Mask:
        """The whole label on its own grid. The case's own is cropped to the brain, and may be averaged."""
        assert files.label is not None
        file = images.read(files.label, files.scheme)
        if not case.preparation and lacks_affine(Grid.of(file), beside=case.frame.grid):
            file = replace(file, header=case.frame.grid.header)
        truth = mask_of(file, None, case.task, trust=True, declared=True)
        return replace(truth, labels=in_task(truth.labels, truth.task or self.task, self.task), task=self.task)


def mask_name(case: str) -> str:
    """Where a run keeps a held-out case's mask."""
    return f"{HELD_OUT}/{case}.nii.gz"


def score_held_out(
    study: Study, settings: Settings, folds: Sequence[Fold], *, with_test: bool
) -> tuple[dict[str, Scores], list[Failure]]:
    """Write the masks, tables and methods, and return the mean scores by split and the cases that failed.

    Each fold is scored on its own validation cases, and all of them together on the test cases.
    """
    parts = [(VALIDATION, fold.number, [fold], study.validation(fold.number)) for fold in folds]
    if with_test:
        parts.append((TEST, None, list(folds), study.test()))
    rows: list[Row] = []
    by_split: dict[str, list[HeldOutScore]] = {}
    for split, number, voters, cases in parts:
        if cases:
            scored = _with_scores_before(study, settings, cases, score_folds(study, settings, voters, cases))
            splits = dict.fromkeys(chose_starting_model(study, cases), VALIDATION)
            for score in scored:
                placed = replace(score, scores=replace(score.scores, split=splits.get(score.scores.case, split)))
                by_split.setdefault(placed.scores.split, []).append(placed)
                rows.append(placed.row(number))
    everyone = [score for scored in by_split.values() for score in scored]
    outputs, models = study.run.outputs, {storage.name(study.run.folder): [score.scores for score in everyone]}
    if rows:
        outputs.write_csv(HELD_OUT_TABLE, rows)
    write_results(outputs, models)
    if with_test:  # until then, another command may be scoring its own fold
        # The mask of a case that has failed or left the data would be an earlier model's.
        current = {mask_name(score.scores.case) for score in everyone if score.scores.status != FAILED}
        remove_outdated(outputs, HELD_OUT, keep=current)
        write_methods(outputs, training_methods(study, settings, folds), scoring_methods(models))
    means = {}
    for split, scored in by_split.items():
        if scored[0].dice_before:
            means[f"{split} before fine-tuning"] = mean_scores([score.dice_before for score in scored])
        means[split] = mean_scores([score.dice for score in scored])
    return means, failures_among(everyone)


def score_folds(
    study: Study, settings: Settings, folds: Sequence[Fold], cases: Sequence[CheckedCase], *, figures: bool = True
) -> list[HeldOutScore]:
    """The scores of the model that averages `folds`. With `figures`, the run keeps each case's picture and mask."""
    description, data = assemble(study, settings, folds)
    return _score_model(study, study.run.path("cache", "models"), description, cases, weights=data, keep=figures)


def mean_scores(dice_by_case: Sequence[dict[str, float]]) -> Scores:
    regions = dict.fromkeys(region for dice in sorted(dice_by_case, key=len, reverse=True) for region in dice)
    means = {region: round(fmean(dice[region] for dice in dice_by_case if region in dice), 4) for region in regions}
    return Scores(cases=len(dice_by_case), dice=means)


def failures_among(scores: Sequence[HeldOutScore]) -> list[Failure]:
    failed = (score.scores for score in scores if score.scores.status == FAILED)
    return [Failure(case=case.case, message=case.message) for case in failed]


def _with_scores_before(
    study: Study, settings: Settings, cases: Sequence[CheckedCase], scores: list[HeldOutScore]
) -> list[HeldOutScore]:
    """Add the scores of the model that is fine-tuned, if it can be run on these cases."""
    if study.init is None:
        return scores
    start = study.init.description
    has_sequences = (any if start.takes_subsets else all)(name in study.task.sequences for name in start.task.sequences)
    if not (has_sequences and study.task.shared_regions(start.task)):
        return scores
    start = start.model_copy(update={"settings": start.settings.model_copy(update={"train": settings.train})})
    before = _score_model(study, study.init.folder, start, cases, weights=None, keep=False)
    return [replace(score, dice_before=old.dice) for score, old in zip(scores, before, strict=True)]


def _score_model(
    study: Study,
    folder: str,
    model: ModelDescription,
    cases: Sequence[CheckedCase],
    *,
    weights: bytes | None,
    keep: bool,
) -> list[HeldOutScore]:
    """Score a model once; later calls read the result. `weights` is its file, if that is not yet in `folder`."""
    run = study.run
    key = key_of(_SCORES_VERSION, model.id, [(case.files.name, case.key) for case in cases], keep, task_key(study.task))
    rows: list[Row] | None = run.read_rebuildable("scores", f"{key}.json")
    if rows is None or (keep and not all(_has_its_files(run, row) for row in rows)):
        if weights is not None:
            storage.write_bytes(storage.join(folder, model.weights), weights)
        job = _Scoring(
            model=folder,
            description=model,
            device=model.settings.train.device,
            written=model.task,
            task=study.task,
            out=run.folder if keep else None,
        )
        rows = sorted(job.rows([case.files for case in cases], "Scoring"), key=lambda row: row["case"])
        if not any(row.get("status") == FAILED for row in rows):  # otherwise the next run tries again
            storage.write_json(run.path("scores", f"{key}.json"), rows)
    regions = study.task.shared_regions(model.task)
    patients = {case.files.name: case.files.patient for case in cases}
    return [HeldOutScore(_scores_in(row, patients[row["case"]]).on_regions(regions), row.get("doubt")) for row in rows]


def _has_its_files(run: Run, row: Row) -> bool:
    """Whether the case's mask is the one that was scored, and its picture is not damaged."""
    mask = run.outputs.read(mask_name(row["case"]))
    return short_hash(mask or b"") == row["mask"] and not run.outputs.is_damaged(figure_name(row["case"]))


def _scores_in(row: Row, patient: str) -> CaseScores:
    return CaseScores(
        row["case"],
        rule_for_case(row["case"]),
        row.get("status", OK),
        regions={region: MeasuredRegion(**measured) for region, measured in row.get("regions", {}).items()},
        message=row.get("message", ""),
        not_assessed=frozenset(row.get("not_assessed", ())),
        reference_moved=row.get("reference_moved", False),
        patient=patient,
    )
