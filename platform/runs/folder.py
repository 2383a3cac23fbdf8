"""The RUN folder: where things lie in it, and the settings that it began with."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from omtseg import storage
from omtseg.config import layers
from omtseg.config.schemes import SCHEMES
from omtseg.config.settings import Settings
from omtseg.config.stored import stored_settings
from omtseg.config.task import Task
from omtseg.data.find.names import parse_channels
from omtseg.data.find.options import ReadOptions
from omtseg.data.splits import Splits
from omtseg.errors import InputError
from omtseg.storage.outputs import OutputFolder

FORMAT = 2
# These choose where and on what a run computes, not what it computes.
PLACEMENT_KEYS = ("train.workers", "train.cpus", "train.device", "train.compile", "train.tracker")


class Run:
    """Everything under `cache/` can be rebuilt. Results are named by what they were made from."""

    def __init__(self, folder: str) -> None:
        self.folder = storage.absolute(folder)
        self.outputs = OutputFolder(self.folder)  # for the files that a user reads, and so may edit

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def shards(self, key: str = "") -> str:
        return self.path("cache", "shards", key)

    def checkpoint(self, key: str) -> str:
        return self.path("cache", "checkpoints", f"{key}.safetensors")

    def network(self, key: str, *names: str) -> str:
        return self.path("networks", key, *names)

    def read(self, *names: str) -> Any:
        """A JSON file's content, or None if it is absent."""
        with suppress(FileNotFoundError):
            return storage.read_json(self.path(*names), limited=False)
        return None

    def read_rebuildable(self, *names: str) -> Any:
        """A JSON file's content, or None if it is absent or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads(storage.read_bytes(self.path(*names)))
        return None

    def record(self) -> dict[str, Any]:
        """What the run began with: `settings`, `training` (whether that began), and the starting model `init`."""
        record: dict[str, Any] = self.read("run.json") or {}
        if record and not isinstance(record.get("format"), int):
            raise InputError(f"{self.path('run.json')} was not written by omtseg. Choose another folder for the run.")
        if record.get("format", FORMAT) > FORMAT:
            raise InputError(
                f"{self.folder} has run format {record['format']}, and this omtseg reads up to {FORMAT}. "
                "Upgrade omtseg."
            )
        return record

    def settings(self) -> Settings | None:
        record = self.record()
        return stored_settings(record["settings"]) if record else None

    def splits(self) -> Splits | None:
        try:
            return None if (values := self.read("splits.json")) is None else Splits.model_validate(values)
        except ValidationError:
            raise InputError(
                f"{self.path('splits.json')} was not written by omtseg. Move it out of the run's folder. "
                "To use nnU-Net's folds, name their file with --splits."
            ) from None

    def is_unfinished(self) -> bool:
        """Whether training began, and has not yet led to a model."""
        record = self.record()
        unfinished = record.get("unfinished")
        if unfinished is None:  # the first release did not say
            unfinished = not storage.exists(self.path("model", "model.json"))
        return bool(record.get("training") and unfinished)

    def changes(self, settings: Settings) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that differs from those with which training began."""
        before = self.settings() if self.record().get("training") else None
        changed = layers.differences(before, settings) if before else {}
        return {key: values for key, values in changed.items() if key not in PLACEMENT_KEYS}

    def refuse(self, changes: Mapping[str, tuple[Any, Any]], keeper: str) -> None:
        if listed := [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items()]:
            raise InputError(
                f"{keeper} keeps the settings that it began with, but {'; '.join(listed)}. "
                "Leave those out to continue this run, and --preset too if it sets them, or choose a new RUN folder."
            )

    def begin(self, settings: Settings) -> None:
        """Store the settings. Once training has begun, refuse any that differ."""
        self.refuse(self.changes(settings), self.folder)
        self.check_split(settings)
        self.remember(settings=settings.model_dump(mode="json"))

    def check_split(self, settings: Settings) -> None:
        """Patients never move, so a new share would be recorded and not obeyed."""
        if (before := self.settings()) and before.split != settings.split and self.read("splits.json"):
            raise InputError(
                f"{self.folder} is already split, with {before.split}. Keep those settings, or choose a new RUN."
            )

    def with_its_sequences(self, settings: Settings) -> Settings:
        """Settings that leave the sequences open take those with which training began."""
        before = self.settings() if self.record().get("training") else None
        if before is None or settings.data.modalities is not None:
            return settings
        return layers.apply(settings, {"data.modalities": before.data.modalities})

    def reading(self, given: ReadOptions) -> ReadOptions:
        """What the user said about the files before holds until they say otherwise."""
        record = self.record()
        labels = record.get("labels")
        earlier = Task.model_validate(labels) if isinstance(labels, dict) else None
        if given.task and given.task.sequences and record.get("training") and (before := self.settings()):
            begun = before.data.modalities or ()
            if given.task.sequences not in (tuple(begun), earlier and earlier.sequences):
                self.refuse({"sequences": (", ".join(begun), ", ".join(given.task.sequences))}, self.folder)
        return ReadOptions(
            labels=given.task or earlier or labels,
            channels=given.channels or tuple(record.get("channels") or ()) or None,
            trust=given.trust,
        )

    def is_of_first_release(self) -> bool:
        """Whether its networks learned BraTS's three tissues whatever the labels held, as all did in format 1."""
        return self.record().get("format") == 1 and storage.exists(self.path("networks"))

    def remember(self, reading: ReadOptions | None = None, **facts: Any) -> None:
        """Store what a later command need not repeat. A label file is stored whole, so it may move."""
        record = self.record() or {"format": FORMAT, "case_keys": "content", "training": False}
        if not self.is_of_first_release():
            record["format"] = FORMAT
        if reading is not None:
            task = reading.task
            known = task is None or task == SCHEMES.get(task.name)
            record["labels"] = task and (task.name if known else task.model_dump(mode="json"))
            record["channels"] = parse_channels(reading.channels) if reading.channels else None
        storage.write_json(self.path("run.json"), record | facts)
