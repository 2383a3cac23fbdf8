"""From finished folds to a saved model."""

from collections.abc import Sequence

from omtseg import storage
from omtseg.config.settings import Settings
from omtseg.config.stored import without_tracker
from omtseg.errors import InputError
from omtseg.models import saved, weights
from omtseg.models.card import model_card
from omtseg.models.phase import phases_of
from omtseg.models.saved import ModelDescription, Training
from omtseg.report.progress import say
from omtseg.runs.folder import Run
from omtseg.runs.stages import Fold
from omtseg.runs.study import Study, with_sequences
from omtseg.storage.outputs import short_hash


def assemble(study: Study, settings: Settings, folds: Sequence[Fold]) -> tuple[ModelDescription, bytes]:
    """The model that averages `folds`, and its weights file."""
    task = study.task_for(settings)
    phases, members = phases_of(settings, task), [fold.member() for fold in folds]
    data = saved.encode_members(members, phases)
    trained = {case.files.name: case for fold in folds for case in study.fitted_on(fold.number, phases[-1].name)[0]}
    # Net0 may have seen a case that the main network left out.
    fingerprints = {
        each for fold in folds for case in study.training(fold.number) for each in case.summary.fingerprints
    }
    earlier = study.init.description if study.init else None
    validated = {each for fold in folds for case in study.validation(fold.number) for each in case.summary.fingerprints}
    if earlier:
        fingerprints.update(earlier.training.fingerprints)
        validated.update(earlier.training.validation_fingerprints)
    description = ModelDescription(
        weights=weights.file_name(data),
        task=task,
        settings=without_tracker(with_sequences(settings, task.sequences)),
        members=len(members),
        checkpoints=len(members[0][-1]),
        training=Training(
            cases=len(trained),
            patients=len({case.files.patient for case in trained.values()}),
            fingerprints=sorted(fingerprints),
            validation_fingerprints=sorted(validated - fingerprints),
            started_from=earlier.id if earlier else None,
        ),
    )
    return description, data


def publish(run: Run, description: ModelDescription, data: bytes) -> None:
    """Keep the model for good under models/<id>, and make RUN/model a copy of it. Damaged files of it are mended."""
    earlier = _description_in(run, "model")
    if earlier and earlier.id != description.id:
        _archive(run, earlier)
    for name in (f"models/{description.id}", "model"):
        there = _description_in(run, name)
        # New held-out cases change a model's scores, and a label file its values, but not its id.
        current = there is not None and _same(there, description)
        card = f"{name}/{saved.CARD}"
        if not current or run.outputs.read(card) is None:
            run.outputs.write(card, model_card(there if there and current else description).encode())
        if not (current and weights.is_whole(run.path(name, description.weights))):
            saved.write_model(run.path(name), there if there and current else description, data)
    if earlier and earlier.weights != description.weights:
        storage.remove(run.path("model", storage.name(earlier.weights)))


def _same(one: ModelDescription, other: ModelDescription) -> bool:
    return (one.id, one.scores, one.subsets, one.task) == (other.id, other.scores, other.subsets, other.task)


def _description_in(run: Run, name: str) -> ModelDescription | None:
    """None where there is none, or only one that cannot be read. That may be a user's file, so it is set aside."""
    path = run.path(name, saved.DESCRIPTION)
    try:
        return saved.read_description(run.path(name)) if storage.exists(path) else None
    except (storage.StorageError, saved.NewerFormatError):
        raise
    except InputError:
        content = storage.read_bytes(path)
        storage.write_bytes(aside := run.path(f"unreadable-{short_hash(content)[:8]}-{saved.DESCRIPTION}"), content)
        say(f"{path} does not describe a model. It is kept as {aside}.")
        storage.remove(path)
        return None


def _archive(run: Run, earlier: ModelDescription) -> None:
    """Complete models/<id> from RUN/model, which a user may have put there, before it is replaced."""
    for name in (storage.name(earlier.weights), saved.CARD, saved.DESCRIPTION):
        source, kept = run.path("model", name), run.path("models", earlier.id, name)
        sound = weights.is_whole(kept) if name.endswith(".safetensors") else storage.exists(kept)
        if not sound and storage.exists(source):
            storage.write_bytes(kept, storage.read_bytes(source))
