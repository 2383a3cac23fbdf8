"""From finished folds to a scored, saved model."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from omtseg import storage
from omtseg.cluster.fanout import explain
from omtseg.config.settings import Settings
from omtseg.data.case import Case, read_case
from omtseg.data.find.files import CaseFiles
from omtseg.data.labels import REGIONS
from omtseg.infer.inference import working_mm
from omtseg.infer.result import Segmentation
from omtseg.models import saved, weights
from omtseg.models.card import model_card
from omtseg.models.saved import ModelDescription, Scores, Training
from omtseg.report.figures import case_figure
from omtseg.report.progress import say
from omtseg.runs.checking import CheckedCase
from omtseg.runs.folder import Run
from omtseg.runs.segmenting import Row, Segmenting
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import OutputFolder
from omtseg.training.loop import region_dice

POOLED_SCHEME = "brats2023"


@dataclass(frozen=True)
class _Scoring(Segmenting):
    figures: str | None

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        settings = self.description.settings
        return read_case(files, settings.data.modalities, with_labels=True, working_mm=working_mm(settings)), None

    def end(self, result: Segmentation, carried: Any) -> Row:
        case = result.case
        assert case.depth is not None and case.region_voxels is not None
        if self.figures:
            try:
                picture = case_figure(
                    case.image[0], case.spacing_mm, result.depth, case.depth, result.cube, result.cube_depth
                )
                OutputFolder(self.figures).write(f"figures/{case.name}.jpg", picture)
            except Exception as error:  # the scores stand without their picture
                say(f"{case.name} has no picture: {explain(error)}")
        dice = region_dice(torch.from_numpy(result.depth), torch.from_numpy(case.depth), case.region_voxels)
        scores = {f"dice_{region}": round(score, 4) for region, score in zip(REGIONS, dice, strict=True)}
        return {"case": case.name, **scores, "doubt": result.row["doubt"]}


def assemble(study: Study, settings: Settings, folds: Sequence[Fold]) -> tuple[ModelDescription, bytes]:
    """The model that averages `folds`, and its weights file."""
    members = [fold.member() for fold in folds]
    data = saved.encode_members(members)
    trained = {e.files.name: e for fold in folds for e in study.fitted_on(fold.number, for_net0=False)[0]}.values()
    # Net0 may have seen a case that the main network left out.
    fingerprints = {entry.summary.fingerprint or "" for fold in folds for entry in study.training(fold.number)}
    earlier = study.init[1] if study.init else None
    schemes = {entry.summary.scheme for entry in trained} - {None}
    description = ModelDescription(
        weights=weights.file_name(data),
        settings=settings,
        labels=str(schemes.pop()) if len(schemes) == 1 else POOLED_SCHEME,
        members=len(members),
        checkpoints=len(members[0].checkpoints),
        training=Training(
            cases=len(trained),
            patients=len({entry.files.patient for entry in trained}),
            fingerprints=sorted(fingerprints.union(earlier.training.fingerprints if earlier else ())),
            started_from=earlier.id if earlier else None,
        ),
    )
    return description, data


def score_folds(
    study: Study, settings: Settings, folds: Sequence[Fold], entries: Sequence[CheckedCase], *, figures: bool = True
) -> list[Row]:
    """Dice on the original grid of the model that averages `folds`, with voting and clean-up, for each case."""
    description, data = assemble(study, settings, folds)
    return score_model(study, study.run.path("cache", "models"), description, entries, data, figures=figures)


def score_model(
    study: Study,
    folder: str,
    model: ModelDescription,
    entries: Sequence[CheckedCase],
    data: bytes | None = None,
    *,
    figures: bool,
) -> list[Row]:
    """Score a model once; later calls read the result. `data` is its weights file, if that is not yet in `folder`."""
    run = study.run
    memo = ("scores", key_of(model.id, [(entry.files.name, entry.key) for entry in entries], figures) + ".json")
    rows: list[Row] | None = run.read_rebuildable(*memo) if entries else []
    if rows is None:
        if data is not None:
            storage.write_bytes(storage.join(folder, model.weights), data)
        job = _Scoring(
            folder, model, model.settings.train.device, study.trust_code, None, run.folder if figures else None
        )
        rows = sorted(job.rows([entry.files for entry in entries], "Scoring"), key=lambda row: row["case"])
        if any("message" in row for row in rows):
            # A failure must neither hold back a trained model nor improve its scores. The next run tries again.
            return [{"case": row["case"], **{f"dice_{region}": 0.0 for region in REGIONS}, **row} for row in rows]
        storage.write_json(run.path(*memo), rows)
    return rows


def mean_scores(rows: Sequence[Row], prefix: str = "") -> Scores:
    dice = {region: round(fmean(row[f"{prefix}dice_{region}"] for row in rows), 4) for region in REGIONS}
    return Scores(cases=len(rows), dice=dice)


def publish(run: Run, description: ModelDescription, data: bytes) -> None:
    """Keep the model for good under models/<id>, and make RUN/model a copy of it. Damaged files of it are mended."""
    earlier = _description_in(run, "model")
    if earlier and earlier.id != description.id:
        _archive(run, earlier)
    for name in (f"models/{description.id}", "model"):
        there = _description_in(run, name)
        # New held-out cases change a model's scores, and nothing else about it.
        current = there is not None and (there.id, there.scores) == (description.id, description.scores)
        card = f"{name}/{saved.CARD}"
        if not current or run.outputs.read(card) is None:
            run.outputs.write(card, model_card(there if there and current else description).encode())
        if not (current and weights.is_whole(run.path(name, description.weights))):
            saved.write_model(run.path(name), there if there and current else description, data)
    if earlier and earlier.weights != description.weights:
        storage.remove(run.path("model", storage.name(earlier.weights)))


def _description_in(run: Run, name: str) -> ModelDescription | None:
    """None where there is none, or only a damaged one. Other JSON of that name is refused, and so left alone."""
    if run.read_rebuildable(name, saved.DESCRIPTION) is None:
        return None
    return saved.read_description(run.path(name))


def _archive(run: Run, earlier: ModelDescription) -> None:
    """Complete models/<id> from RUN/model, which a user may have put there, before it is replaced."""
    for name in (storage.name(earlier.weights), saved.CARD, saved.DESCRIPTION):
        source, kept = run.path("model", name), run.path("models", earlier.id, name)
        sound = weights.is_whole(kept) if name.endswith(".safetensors") else storage.exists(kept)
        if not sound and storage.exists(source):
            storage.write_bytes(kept, storage.read_bytes(source))
