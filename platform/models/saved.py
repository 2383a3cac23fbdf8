"""The saved model: `model.json`, one safetensors file and a model card. It holds no patient id and no path."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from omtseg import storage
from omtseg.config.settings import Settings
from omtseg.config.stored import changed_values, stored_settings
from omtseg.errors import InputError
from omtseg.models import weights
from omtseg.models.assembly import Weights
from omtseg.storage.keys import key_of

FORMAT = 1
DESCRIPTION = "model.json"
CARD = "README.md"


class Member(NamedTuple):
    """One fold's networks."""

    net0: Weights | None
    checkpoints: Sequence[Weights]  # best first


class Training(BaseModel):
    cases: int
    patients: int
    fingerprints: list[str]  # one-way digests of the scans trained on, through every fine-tuning
    started_from: str | None = None  # the id of the model that was fine-tuned


class Scores(BaseModel):
    cases: int
    dice: dict[str, float]


class ModelDescription(BaseModel):
    format: int = FORMAT
    weights: str
    settings: Settings
    labels: str  # the scheme in which masks are written
    members: int
    checkpoints: int
    training: Training
    scores: dict[str, Scores] = {}  # by split
    versions: dict[str, str] = {}

    @property
    def id(self) -> str:
        """Names what the model predicts: the same id means the same masks."""
        values = {
            name: value for name, value in changed_values(self.settings).items() if name not in ("train", "split")
        }
        return key_of(self.weights, values)[:12]


def encode_members(members: Sequence[Member]) -> bytes:
    groups: dict[str, Weights] = {}
    for number, member in enumerate(members):
        if member.net0 is not None:
            groups[f"{number}.net0"] = member.net0
        groups |= {f"{number}.best{rank}": state for rank, state in enumerate(member.checkpoints)}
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
        raise InputError(f"{path} has model format {version}, and this omtseg reads up to {FORMAT}. Upgrade omtseg.")
    try:
        return ModelDescription.model_validate({**values, "settings": stored_settings(values["settings"])})
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not describe a model. Copy it again from its source. {error}") from None


def read_members(folder: str, description: ModelDescription) -> list[Member]:
    return decode_members(weights.read(storage.join(folder, storage.name(description.weights))))


def decode_members(groups: Mapping[str, Weights]) -> list[Member]:
    count = len({name.partition(".")[0] for name in groups})
    return [Member(groups.get(f"{number}.net0"), ranked(groups, f"{number}.")) for number in range(count)]


def ranked(groups: Mapping[str, Weights], prefix: str = "") -> list[Weights]:
    """The groups best0, best1, … in order."""
    return [groups[name] for rank in range(len(groups)) if (name := f"{prefix}best{rank}") in groups]


def write_model(folder: str, description: ModelDescription, data: bytes) -> None:
    """The description goes last, so a reader finds the whole of the old model or of the new."""
    if not weights.is_whole(path := storage.join(folder, description.weights)):
        storage.write_bytes(path, data)
    storage.write_json(storage.join(folder, DESCRIPTION), description.model_dump(mode="json"))
