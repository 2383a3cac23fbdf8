"""What a model takes from its validation cases once it is trained: its clean-up, and each subset's score."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from omtseg import storage
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data.case import Case, read_case, relabelled
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import in_region
from omtseg.infer.clean_up_rules import RULES, best_rule, scores_by_rule
from omtseg.infer.cleanup import class_around
from omtseg.infer.result import Segmentation
from omtseg.infer.support import unsupported_regions
from omtseg.metrics.overlap import dice
from omtseg.metrics.rules import rule_for_case
from omtseg.models.saved import SubsetScores
from omtseg.report.progress import say
from omtseg.runs.held_out import mean_scores
from omtseg.runs.publishing import assemble
from omtseg.runs.segmenting import Row, Segmenting
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study, listed
from omtseg.storage.keys import key_of

_EVERY_SUBSET_UP_TO = 4  # sequences. Of more, each is scored alone and left out
_NO_CLEAN_UP = {"predict.clean_up": {}, "predict.min_et_mm3": 0, "predict.min_component_mm3": 0}
_NO_VOTING = {"predict.checkpoints": 1, "predict.orientations": 1, "predict.maps": 1}


@dataclass(frozen=True)
class _Trial(CaseFiles):
    """A validation case, of which the model is shown only some sequences."""

    shown: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Trying(Segmenting):
    tries_rules: bool

    def wants_probabilities(self) -> bool:
        return self.tries_rules

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        assert isinstance(files, _Trial)
        working_mm = self.description.phases()[-1].view.working_mm
        # The label was checked against all the sequences, and might fail against fewer.
        case = read_case(
            replace(files, trust=True), files.shown, with_labels=True, working_mm=working_mm, surveyed=True
        )
        return relabelled(case, self.written), files.shown

    def end(self, result: Segmentation, carried: Any) -> Row:
        case, task = result.case, result.task
        assert case.labels is not None
        scores: dict[str, Any] = {}
        for number, region in enumerate(task.region_names):
            predicted, truth = (in_region(labels, task.indices(region)) for labels in (result.labels, case.labels))
            if not self.tries_rules:
                scores[region] = dice(predicted, truth)
            elif region not in unsupported_regions(self.description, carried):
                voxel_mm3, rule = math.prod(case.spacing_mm), rule_for_case(case.name)
                scores[region] = scores_by_rule(predicted, result.probabilities[number], truth, voxel_mm3, rule)
        return {"case": case.name, "sequences": list(carried), "scores": scores}


def fitted_settings(study: Study, settings: Settings, folds: Sequence[Fold]) -> Settings:
    """With `predict.fit`, the settings with the cases' voxel size and a rule for each region, where unset."""
    if not settings.predict.fit:
        return settings
    spacing_mm = statistics.median(min(case.summary.spacing_mm or (1.0,)) for case in study.training(None))
    settings = layers.apply(settings, {"predict.spacing_mm": settings.predict.spacing_mm or round(spacing_mm, 3)})
    task, uncleaned = study.task_for(settings), layers.apply(settings, _NO_CLEAN_UP)
    rows = [row for fold in folds for row in _tried(study, uncleaned, fold, [task.sequences], cases=None)]
    rules = {
        region: best_rule(
            [row["scores"][region] for row in rows if region in row["scores"]],
            spares_largest=not class_around(region, task),  # so that clean-up never empties a mask
        )
        for region in task.region_names
    } | settings.predict.clean_up
    return layers.apply(settings, {"predict.clean_up": {region: rule.model_dump() for region, rule in rules.items()}})


def subset_scores(study: Study, settings: Settings, folds: Sequence[Fold]) -> list[SubsetScores]:
    """The mean Dice with all the sequences and then with each subset, on validation cases that have them all."""
    sequences = study.task_for(settings).sequences
    if not settings.augment.missing or len(sequences) < 2:
        return []
    count = len(sequences)
    sizes = range(count, 0, -1) if count <= _EVERY_SUBSET_UP_TO else (count, count - 1, 1)
    subsets = [subset for size in sizes for subset in itertools.combinations(sequences, size)]
    quick, cases = layers.apply(settings, _NO_VOTING), math.ceil(settings.predict.subset_cases / len(folds))
    rows = [row for fold in folds for row in _tried(study, quick, fold, subsets, cases)]
    found = {subset: [row["scores"] for row in rows if tuple(row["sequences"]) == subset] for subset in subsets}
    if not all(found.values()):
        return []
    return [SubsetScores(sequences=subset, **dict(mean_scores(scores))) for subset, scores in found.items()]


def _tried(
    study: Study, settings: Settings, fold: Fold, subsets: list[tuple[str, ...]], cases: int | None
) -> list[Row]:
    """Try every clean-up rule on all of a fold's validation cases, or else each subset on so many complete `cases`.

    A trial that fails is left out, and named.
    """
    run, chosen = study.run, study.validation(fold.number)
    if cases is not None:
        chosen = [case for case in chosen if case.files.among(subsets[0]) == subsets[0]][:cases]
    if not chosen:
        return []
    model, weights = assemble(study, settings, [fold])
    tried = subsets if cases is not None else [rule.model_dump() for rule in RULES]
    key = key_of(model.id, [(case.files.name, case.key) for case in chosen], tried)
    rows: list[Row] | None = run.read_rebuildable("scores", f"{key}.json")
    if rows is None:
        folder = run.path("cache", "models")
        storage.write_bytes(storage.join(folder, model.weights), weights)
        job = _Trying(folder, model, settings.train.device, model.task, tries_rules=cases is None)
        # Fewer sequences might not show which scheme the label is in.
        known = [replace(case.files, scheme=case.files.scheme or case.summary.task) for case in chosen]
        trials = [_Trial(**vars(files), shown=files.among(subset) or subset) for files in known for subset in subsets]
        rows = list(job.rows(trials, "Fitting the clean-up" if cases is None else "Scoring subsets of the sequences"))
        rows.sort(key=lambda row: (row["case"], row.get("sequences", [])))
        if failed := [row for row in rows if "scores" not in row]:
            say(f"{len(failed)} trial(s) on validation cases failed, and are left out:{listed(failed[:1])}")
        else:
            storage.write_json(run.path("scores", f"{key}.json"), rows)
    return [row for row in rows if "scores" in row]
