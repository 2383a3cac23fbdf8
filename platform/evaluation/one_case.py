"""A worker's part of `evaluate`: read one case's masks, score them and draw them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain
from omtseg.config.schemes import GLIOMA
from omtseg.config.task import Task
from omtseg.data.case import Case, read_case
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import count_classes
from omtseg.data.masks import Mask, MaskFile, own_prediction, read_mask
from omtseg.data.moved_reference import beside_prediction, brain_on
from omtseg.errors import InputError, OmtsegError
from omtseg.evaluation.mask_pair import MaskPair, was_moved
from omtseg.infer.earlier_mask import is_made_from
from omtseg.metrics.boxes import EMPTY_BOX, Box, bounding_box
from omtseg.metrics.cases import FAILED, CaseScores
from omtseg.metrics.rules import Rule
from omtseg.report import figure_name
from omtseg.report.figures import case_figure, pictured_sequences
from omtseg.storage.outputs import OutputFolder, require_shared

_CONTRAST_PAIR = ("t1", "t1ce")


@dataclass(frozen=True)
class MaskSource:
    file: MaskFile
    declared: bool  # the user gave the file's scheme
    row: dict[str, Any] | None = None  # in the cases.csv beside it

    def read_as(self, scheme: Task) -> "MaskSource":
        return replace(self, file=replace(self.file, scheme=scheme))


@dataclass(frozen=True, kw_only=True)
class CaseJob:
    case: str
    truth: MaskSource
    predictions: tuple[MaskSource | None, ...]  # one for each folder of predictions
    scans: CaseFiles | None
    rule: Rule
    out: str
    trust: bool
    truth_may_be_predicted: bool = False  # as when the masks of one model are scored against another's


@dataclass(frozen=True, kw_only=True)
class MaskFacts:
    """What reading a mask showed. The defaults are those of a mask that is missing or unreadable."""

    task: Task | None = None
    states_scheme: bool = False
    edited: bool = False
    is_prediction: bool = False
    values: frozenset[int] = frozenset()  # that its task writes for the classes in it

    @classmethod
    def of(cls, mask: Mask) -> "MaskFacts":
        values: frozenset[int] = frozenset()
        if mask.task:
            voxels = count_classes(mask.labels[bounding_box(mask.labels) or EMPTY_BOX], mask.task)
            values = frozenset(compress(mask.task.written_values[1:], voxels))
        return cls(
            task=mask.task,
            states_scheme=mask.states_scheme,
            edited=mask.edited,
            is_prediction=mask.is_prediction,
            values=values,
        )


@dataclass(frozen=True)
class ScoredPrediction:
    scores: CaseScores
    mask: MaskFacts = MaskFacts()
    compared_in: Task | None = None


@dataclass(frozen=True)
class CaseResult:
    job: CaseJob
    truth: MaskFacts
    predictions: list[ScoredPrediction]


def evaluate_case(job: CaseJob) -> CaseResult:
    """The case's scores for each set of predictions. The first set is also drawn."""
    require_shared(job.out)
    results: list[ScoredPrediction] = []
    truth = drawn = raw = None
    for source in job.predictions:
        try:
            truth = truth or _read_reference(job)
            predicted = _read_prediction(source, job) if source else None
            moved, case = beside_prediction(truth, predicted, job.scans) if predicted else (truth, None)
            # An empty reference needs no scheme.
            pair = MaskPair.of(predicted, replace(moved, task=truth.task or (predicted and predicted.task) or GLIOMA))
            facts = MaskFacts.of(predicted) if predicted else MaskFacts()
            scores = replace(pair.scores(job.case, job.rule), reference_moved=was_moved(truth, moved))
            results.append(ScoredPrediction(scores, facts, compared_in=pair.task))
            if len(results) == 1:
                drawn, raw = pair, case
        except Exception as error:  # One bad case must not stop the others.
            results.append(_failed(job, explain(error)))
    outputs, figure = OutputFolder(job.out), figure_name(job.case)
    try:
        outputs.remove(figure)  # first, so that no failure leaves an earlier evaluation's picture
        if drawn:
            outputs.write(figure, _picture(drawn, job.scans, raw))
    except Exception as error:  # The scores stand without their picture.
        scores = results[0].scores
        message = f"{scores.message} No picture: {explain(error)}".lstrip()
        results[0] = replace(results[0], scores=replace(scores, message=message))
    return CaseResult(job, MaskFacts.of(truth) if truth else MaskFacts(), results)


def lost_case(job: CaseJob) -> CaseResult:
    OutputFolder(job.out).remove(figure_name(job.case))
    return CaseResult(job, MaskFacts(), [_failed(job, LOST) for _ in job.predictions])


def _failed(job: CaseJob, message: str) -> ScoredPrediction:
    """It counts with the worst scores. Dropping it, or taking it as empty, could raise a mean."""
    return ScoredPrediction(CaseScores(job.case, job.rule, FAILED, regions={}, message=message))


def _read(source: MaskSource, job: CaseJob, *, shared: bool = False) -> Mask:
    file = source.file
    return read_mask(
        file.path, file.scheme, trust=job.trust, declared=source.declared, shared=shared, case=job.case, row=source.row
    )


def _read_reference(job: CaseJob) -> Mask:
    try:
        truth = _read(job.truth, job)
    except InputError:
        if job.truth.file.scheme or not (shown := _scheme_by_anatomy(job)):
            raise
        truth = _read(job.truth.read_as(shown), job)
    if truth.is_prediction and not job.truth_may_be_predicted:
        raise own_prediction(job.truth.file.path)
    return truth


def _scheme_by_anatomy(job: CaseJob) -> Task | None:
    """The scheme that `check` finds for a label that declares none, from where its scans take up contrast."""
    if job.scans:
        with suppress(InputError):
            return read_case(replace(job.scans, label=job.truth.file.path), _CONTRAST_PAIR, with_labels=True).task
    return None


def _read_prediction(source: MaskSource, job: CaseJob) -> Mask:
    try:
        mask = _read(source, job, shared=len(job.predictions) > 1)
    except storage.StorageError:
        raise
    except InputError as error:
        raise InputError(str(error).replace("--labels", "--prediction-labels")) from None
    path, row = source.file.path, source.row or {}
    # A failed row names a model only if the mask is of the scans that failed.
    in_doubt = mask.note is not None and row.get("status") == "failed" and not row.get("model")
    if in_doubt and not (job.scans and is_made_from(path, job.scans)):
        raise InputError(
            f"The last `omtseg predict` of this case failed, and {path} may be of other scans. Mend the failure, "
            f"which cases.csv gives as: {row.get('message')}"
        )
    return mask


def _picture(pair: MaskPair, scans: CaseFiles | None, raw: Case | None) -> bytes:
    truth = pair.truth
    background, box = _background(scans, truth, raw) if scans else ({}, ())
    return case_figure(background, truth.spacing_mm, pair.task, pair.predicted_labels[box], truth=truth.labels[box])


def _background(scans: CaseFiles, truth: Mask, raw: Case | None) -> tuple[dict[str, NDArray[Any]], Box]:
    """The brain in the pictured sequences and its box in the reference's grid, unless it is unreadable or elsewhere."""
    try:
        case = raw or read_case(scans, pictured_sequences(scans.scans))
    except (OmtsegError, OSError):
        return {}, ()
    if case.preparation:
        return brain_on(case, truth.grid)
    crop_to_grid = np.linalg.solve(truth.affine, case.frame.affine)
    starts = np.rint(crop_to_grid[:3, 3]).astype(int)
    box = tuple(slice(start, start + length) for start, length in zip(starts, case.brain.shape, strict=True))
    fits = np.allclose(crop_to_grid[:3, :3], np.eye(3), atol=0.01) and truth.labels[box].shape == case.brain.shape
    return (dict(zip(case.modalities, case.image, strict=True)), box) if fits else ({}, ())
