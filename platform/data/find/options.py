"""What a user says about a data set's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omtseg import storage
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.files import Found


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the files: `--labels`, `--channels` and `--trust-names`."""

    labels: str | None = None
    channels: tuple[str, ...] | None = None
    trust: bool = False

    def find(self, data: str, modalities: Sequence[str]) -> Found:
        options: dict[str, Any] = {"labels": self.labels, "channels": self.channels, "trust": self.trust}
        return find_cases(storage.absolute(data), modalities=modalities, **options)
