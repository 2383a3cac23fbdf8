"""What only all the cases of an evaluation show together: their label schemes, and the regions that count."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from omtseg.config.schemes import GLIOMA, SCHEMES, is_glioma
from omtseg.config.task import Task
from omtseg.errors import InputError
from omtseg.evaluation.one_case import CaseJob, CaseResult, MaskFacts, MaskSource, ScoredPrediction
from omtseg.metrics.cases import CaseScores, labels_look_permuted


@dataclass(frozen=True)
class MaskFolder:
    """`option` gives its scheme on the command line, and `declared` says that the user did."""

    path: str
    option: str
    declared: bool


def jobs_to_repeat(
    results: Sequence[CaseResult], folders: Sequence[MaskFolder], *, trust: bool
) -> tuple[list[CaseJob], list[str]]:
    """The cases that were read in a scheme which the others contradict, in the right one, and notes that say so.

    `folders` holds the references' folder and then each folder of predictions.
    """
    masks = [[result.truth, *(scored.mask for scored in result.predictions)] for result in results]
    binary = [
        not (trust and folder.declared) and _is_binary(folder, facts)
        for folder, facts in zip(folders, zip(*masks, strict=True), strict=True)
    ]
    notes = [
        f"The masks in {folder.path} hold only one value, so they are read as binary."
        for folder, is_binary in zip(folders, binary, strict=True)
        if is_binary
    ]
    usual = SCHEMES["binary"] if binary[0] else _usual_task(results)
    jobs = []
    for result, facts in zip(results, masks, strict=True):
        job = result.job
        truth, *predictions = (
            _as_binary(source, fact) if is_binary else source
            for source, fact, is_binary in zip((job.truth, *job.predictions), facts, binary, strict=True)
        )
        assert truth is not None
        if result.truth.task is None and any(scored.compared_in for scored in result.predictions):
            truth = truth.read_as(usual)  # it is empty
        if (truth, *predictions) != (job.truth, *job.predictions):
            jobs.append(replace(job, truth=truth, predictions=tuple(predictions)))
    return jobs, notes


def check_permutation(folder: MaskFolder, scored: Sequence[ScoredPrediction]) -> list[str]:
    """Refuse labels that look exchanged. Only warn when the user or the masks themselves gave their scheme."""
    finding = (
        f"The tissues in {folder.path} are those of the references under each other's labels, as if in another scheme."
    )
    if not folder.declared and labels_look_permuted(case.scores for case in scored if not case.mask.states_scheme):
        raise InputError(f"{finding} State both schemes with --labels and --prediction-labels.")
    permuted = labels_look_permuted(case.scores for case in scored)
    return [f"{finding} Check --labels and --prediction-labels."] if permuted else []


def on_shared_regions(
    results: Sequence[CaseResult], folders: Sequence[MaskFolder]
) -> tuple[list[list[CaseScores]], list[str]]:
    """Each folder's scores on the regions that a case's masks all have, and notes on the regions that are left out.

    A prediction that is missing, failed or empty has the regions of the others in its folder, and an unreadable
    reference those of most references. `folders` holds only the folders of predictions.
    """
    usual, true_tasks = _usual_task(results), {result.truth.task for result in results}
    folder_tasks = [
        _distinct(result.predictions[place].mask.task for result in results) for place in range(len(folders))
    ]
    sets: list[list[CaseScores]] = [[] for _ in folders]
    not_predicted: dict[str, Counter[str]] = {folder.path: Counter() for folder in folders}
    not_in_truth: dict[str, Counter[str]] = {folder.path: Counter() for folder in folders}
    renamed: dict[tuple[str, str, str], None] = {}
    for result in results:
        expected = result.job.truth.file.scheme
        truth = result.truth.task or (expected if expected and expected in true_tasks else usual)
        regions = list(truth.region_names)
        for folder, scored, others in zip(folders, result.predictions, folder_tasks, strict=True):
            tasks = _distinct([scored.mask.task]) or others or [truth]
            shared = {own: theirs for task in tasks for own, theirs in truth.shared_regions(task).items()}
            predicted = dict.fromkeys(region for task in tasks for region in task.region_names)
            regions = [region for region in regions if region in shared]
            renamed |= {(own, it, folder.path): None for own, it in shared.items() if own.casefold() != it.casefold()}
            not_predicted[folder.path].update(region for region in truth.region_names if region not in shared)
            not_in_truth[folder.path].update(region for region in predicted if region not in shared.values())
        for cases, scored in zip(sets, result.predictions, strict=True):
            cases.append(scored.scores.on_regions(regions))
    notes = [f"The references' {own} is compared with the region {theirs} in {path}." for own, theirs, path in renamed]
    for path in not_predicted:
        notes += _left_out(not_predicted[path], len(results), f"the predictions in {path} have no such region")
        notes += _left_out(not_in_truth[path], len(results), f"the references have no such region to compare {path} on")
    if not any(case.regions for case in sets[0]):
        raise InputError(
            f"The references and the sets of predictions share no region. Evaluate each set alone. {' '.join(notes)}"
        )
    return sets, notes


def _left_out(cases_by_region: Counter[str], total: int, reason: str) -> list[str]:
    regions = [
        region if cases == total else f"{region} (in {cases} of {total} cases)"
        for region, cases in cases_by_region.items()
    ]
    return [f"Left out of the scores: {', '.join(regions)}, because {reason}."] if regions else []


def _is_binary(folder: MaskFolder, masks: Sequence[MaskFacts]) -> bool:
    """Whether a BraTS scheme made one tissue of every mask in a folder. That is refused if the user declared it."""
    unstated = [mask for mask in masks if not mask.states_scheme]
    as_glioma = [mask.task for mask in unstated if mask.task and is_glioma(mask.task)]
    if not as_glioma or {value for mask in unstated for value in mask.values} != {1}:
        return False
    if folder.declared:
        task = as_glioma[0]
        raise InputError(
            f"The masks in {folder.path} hold only the value 1, which {task.name} reads as "
            f"{task.class_names[task.index_of_value[1] - 1]}. If it marks the whole tumour, "
            f"give {folder.option} binary. If the scheme is right, add --trust-names."
        )
    return True


def _as_binary(source: MaskSource | None, mask: MaskFacts) -> MaskSource | None:
    return source.read_as(SCHEMES["binary"]) if source and mask.task and not mask.states_scheme else source


def _usual_task(results: Sequence[CaseResult]) -> Task:
    """That of most references, or of most predictions if every reference is empty."""
    references = [result.truth.task for result in results]
    predictions = [scored.mask.task for result in results for scored in result.predictions]
    counts = Counter(filter(None, references)) or Counter(filter(None, predictions))
    return max(counts, key=counts.__getitem__, default=GLIOMA)


def _distinct(tasks: Iterable[Task | None]) -> list[Task]:
    return list(dict.fromkeys(filter(None, tasks)))
