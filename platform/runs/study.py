"""The checked cases of a run and their split: what all of its folds and trials share."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from omtseg import storage
from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.data.find.options import ReadOptions
from omtseg.data.splits import Splits, make_splits
from omtseg.data.views import build_view
from omtseg.errors import InputError
from omtseg.models.saved import ModelDescription
from omtseg.report import Status
from omtseg.report.progress import say
from omtseg.runs.checking import CheckedCase, check_cases
from omtseg.runs.folder import Run
from omtseg.runs.survey_cache import SurveyCache, etag_names

MOST_LISTED = 20


@dataclass(frozen=True)
class Study:
    run: Run
    entries: dict[str, CheckedCase]
    splits: Splits
    trust_code: bool = False
    init: tuple[str, ModelDescription] | None = None  # the model to fine-tune, and its folder
    skip_bad: bool = False
    # Why a case gave no shard, by (case, fold, whether for Net0). It grows as the stages run.
    unprepared: dict[tuple[str, int | None, bool], str] = field(default_factory=dict)
    sound_networks: set[str] = field(default_factory=set)  # the keys of those whose files this command has verified

    def training(self, fold: int | None) -> list[CheckedCase]:
        return self._ordered(self.splits.train(fold))

    def validation(self, fold: int | None) -> list[CheckedCase]:
        return self._unseen(self.splits.validation(fold))

    def test(self) -> list[CheckedCase]:
        return self._unseen(self.splits.test)

    def fitted_on(self, fold: int | None, for_net0: bool) -> tuple[list[CheckedCase], list[CheckedCase]]:
        """One network's training and validation cases."""
        training, validation = (
            [entry for entry in part if (entry.files.name, fold, for_net0) not in self.unprepared]
            for part in (self.training(fold), self.validation(fold))
        )
        return training, validation

    def _unseen(self, names: Sequence[str]) -> list[CheckedCase]:
        """A case on which the starting model was trained cannot score its successor."""
        seen = set(self.init[1].training.fingerprints if self.init else ())
        return [entry for entry in self._ordered(names) if entry.summary.fingerprint not in seen]

    def _ordered(self, names: Sequence[str]) -> list[CheckedCase]:
        """By content, so that renaming a case changes nothing."""
        return sorted((self.entries[name] for name in names), key=lambda entry: (entry.summary.fingerprint, entry.key))


def note(status: Status, message: str) -> None:
    status.notes.append(message)
    say(message)


def listed(failures: Sequence[dict[str, str]]) -> str:
    """One line for each failure, for an error message."""
    lines = [f["message"] if f["case"] in f["message"] else f"{f['case']}: {f['message']}" for f in failures]
    more = [f"and {len(lines) - MOST_LISTED} more, which report.html lists."] if len(lines) > MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:MOST_LISTED] + more)


def usable_cases(
    data: str, run: Run, settings: Settings, reading: ReadOptions, status: Status
) -> dict[str, CheckedCase]:
    """The cases that can be trained on. Every other one is added to `status.failures`."""
    modalities = settings.data.modalities
    cache = SurveyCache(run, modalities, reading.trust)
    try:
        checked = check_cases(data, reading, modalities, cache=cache)
    finally:
        cache.save()
    status.failures += checked.problems
    for message in checked.notes:
        note(status, message)
    usable = {}
    for entry in checked.entries:
        files = entry.files
        if entry.summary.problems:
            continue
        if files.label is None:
            where = storage.parent(files.scan_paths[0])
            message = files.label_problem or f"there is no label file in {where}. Add {files.name}_seg.nii.gz."
            status.failures.append({"case": files.name, "message": message})
        else:
            usable[files.name] = entry
    earlier_keys = etag_names(run, list(usable.values()))
    usable = {name: replace(entry, key=earlier_keys.get(entry.key, entry.key)) for name, entry in usable.items()}
    doubts = [
        {"case": name, "message": text} for name, entry in usable.items() for text in entry.summary.review_reasons
    ]
    if doubts:
        note(status, f"These cases are used, but deserve a look:{listed(doubts)}")
    for names in checked.duplicates:
        note(status, f"{' and '.join(names)} are the same scan. They stay on one side of the split.")
    return usable


def open_study(
    data: str,
    run: Run,
    settings: Settings,
    reading: ReadOptions,
    status: Status,
    *,
    folds: int = 0,
    splits_file: str | None = None,
    skip_bad: bool = False,
    trust_code: bool = False,
    init: tuple[str, ModelDescription] | None = None,
) -> Study:
    """Check the cases, and split them as the run did before."""
    entries = usable_cases(data, run, settings, reading, status)
    if not entries or (status.failures and not skip_bad):
        remedy = "Mend them, or add --skip-bad to train on the rest." if entries else "Nothing is left to train on."
        raise InputError(f"{len(status.failures)} problem(s) in {data}:{listed(status.failures)}\n{remedy}")
    if status.failures:
        note(status, f"Left out, as asked:{listed(status.failures)}")
    earlier = run.read("splits.json")
    splits = make_splits(
        [entry.files for entry in entries.values()],
        {name: entry.summary.fingerprint for name, entry in entries.items()},
        validation_fraction=settings.split.validation,
        test_fraction=settings.split.test,
        folds=folds,
        seed=settings.split.seed,
        earlier=Splits.model_validate(earlier) if earlier else None,
        imported=storage.absolute(splits_file) if splits_file else None,
    )
    study = Study(run, entries, splits, trust_code, init, skip_bad)
    held = f"{splits.folds} folds" if splits.folds else f"{len(splits.validation())} to validate"
    note(
        status,
        f"{len(entries)} cases: {len(splits.train())} to train, {held}, {len(splits.test)} locked away for testing. "
        f"Patients are told apart by: {splits.patient_source}.",
    )
    parts = [None, *range(splits.folds)]
    held_out = len(splits.test) + sum(len(splits.validation(fold)) for fold in parts)
    if seen := held_out - len(study.test()) - sum(len(study.validation(fold)) for fold in parts):
        note(status, f"The starting model was trained on {seen} of the held-out cases, so they are not scored.")
    return study


def save_splits(study: Study) -> None:
    storage.write_json(study.run.path("splits.json"), study.splits.model_dump(mode="json"))


def with_spacing(settings: Settings, entries: Sequence[CheckedCase]) -> Settings:
    """Fix the spacing of a view that has one: the median of the cases' finest sides."""
    if settings.view.spacing_mm or build_view(settings).magnifies:
        return settings
    spacing_mm = statistics.median(min(entry.summary.spacing_mm or (1.0,)) for entry in entries)
    return layers.apply(settings, {"view.spacing_mm": round(spacing_mm, 3)})
