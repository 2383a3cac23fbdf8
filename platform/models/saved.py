"""The saved model: `model.json`, one safetensors file and a model card. It holds no patient id and no path."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel, ValidationError

from omtseg import storage
from omtseg.config.schemes import first_release_task, task_key
from omtseg.config.settings import Settings
from omtseg.config.stored import changed_values, stored_settings
from omtseg.config.task import Task
from omtseg.errors import InputError
from omtseg.models import weights
from omtseg.models.assembly import Weights
from omtseg.models.phase import Phase, phases_of
from omtseg.storage.keys import key_of

FORMAT = 2  # format 1 names a BraTS scheme in place of the task
DESCRIPTION = "model.json"
CARD = "README.md"


# One fold's networks: for each phase, its checkpoints, best first.
Member = Sequence[Sequence[Weights]]


class NewerFormatError(InputError):
    """The model is sound, and needs a later release."""


class Training(BaseModel):
    cases: int
    patients: int
    fingerprints: list[str]  # one-way digests of the scans trained on, through every fine-tuning
    validation_fingerprints: list[str] = []  # of the other scans, that chose its checkpoints and clean-up
    started_from: str | None = None  # the id of the model that was fine-tuned


class Scores(BaseModel):
    cases: int
    dice: dict[str, float]


class SubsetScores(Scores):
    sequences: tuple[str, ...]


class ModelDescription(BaseModel):
    format: int = FORMAT
    weights: str
    task: Task
    settings: Settings
    members: int
    checkpoints: int
    training: Training
    scores: dict[str, Scores] = {}  # by split
    subsets: list[SubsetScores] = []  # on validation cases and without voting, with all the sequences first
    versions: dict[str, str] = {}

    @property
    def id(self) -> str:
        """Names what the model predicts: the same id means the same masks."""
        values = changed_values(self.settings)
        predicting = {name: value for name, value in values.items() if name not in ("train", "split")}
        task = task_key(self.task)
        return key_of(self.weights, predicting, *([task] if task else []))[:12]

    @property
    def takes_subsets(self) -> bool:
        """Whether a case may lack some of the sequences."""
        return self.settings.augment.missing > 0

    def phases(self) -> list[Phase]:
        return phases_of(self.settings, self.task)


def group_name(member: int, phase: str, rank: int) -> str:
    """The name of one network among a model's weights."""
    return f"{member}.net0" if phase == "net0" else f"{member}.best{rank}"


def encode_members(members: Sequence[Member], phases: Sequence[Phase]) -> bytes:
    groups = {
        group_name(number, phase.name, rank): state
        for number, member in enumerate(members)
        for phase, checkpoints in zip(phases, member, strict=True)
        for rank, state in enumerate(checkpoints)
    }
    return weights.encode(groups)


def read_description(folder: str) -> ModelDescription:
    path = storage.join(folder, DESCRIPTION)
    try:
        values = storage.read_json(path)
    except FileNotFoundError:
        inner = storage.join(folder, "model")
        hint = f"Did you mean {inner}?" if storage.exists(inner) else "Give the `model` folder of a finished run."
        raise InputError(f"{folder} is not a model: it has no {DESCRIPTION}. {hint}") from None
    version = values.get("format") if isinstance(values, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormatError(
            f"{path} has model format {version}, and this omtseg reads up to {FORMAT}. Upgrade omtseg."
        )
    try:
        settings = stored_settings(values["settings"])
        if values.get("format", 1) == 1:
            values["task"] = first_release_task(values["labels"], settings.data.modalities or ())
        return ModelDescription.model_validate({**values, "format": FORMAT, "settings": settings})
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not describe a model. Copy it again from its source. {error}") from None


def read_members(folder: str, description: ModelDescription) -> list[Member]:
    return decode_members(weights.read(storage.join(folder, storage.name(description.weights))))


def decode_members(groups: Mapping[str, Weights]) -> list[Member]:
    members: list[Member] = []
    for number in range(len({name.partition(".")[0] for name in groups})):
        net0 = groups.get(group_name(number, "net0", rank=0))
        main = ranked(groups, f"{number}.")
        members.append([main] if net0 is None else [[net0], main])
    return members


def ranked(groups: Mapping[str, Weights], prefix: str = "") -> list[Weights]:
    """The groups best0, best1, … in order."""
    return [groups[name] for rank in range(len(groups)) if (name := f"{prefix}best{rank}") in groups]


def write_model(folder: str, description: ModelDescription, data: bytes) -> None:
    """The description goes last, so a reader finds the whole of the old model or of the new."""
    if not weights.is_whole(path := storage.join(folder, description.weights)):
        storage.write_bytes(path, data)
    storage.write_json(storage.join(folder, DESCRIPTION), description.model_dump(mode="json"))
