"""What a user says about a data set's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from omtseg import storage
from omtseg.config.task import Task
from omtseg.data.find.descriptions.task_file import task_named
from omtseg.data.find.discovery import find_cases
from omtseg.data.find.files import Found


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the files: `--labels`, `--channels` and `--trust-names`."""

    labels: str | Task | None = None  # a scheme's name, a label file's path, or the task itself
    channels: str | tuple[str, ...] | None = None  # such as "flair,t1,t1ce,t2"
    trust: bool = False

    @cached_property
    def task(self) -> Task | None:
        """What `labels` names. A file is read once."""
        return task_named(self.labels) if self.labels else None

    def find(self, data: str, modalities: Sequence[str] | None, *, partial: bool = False) -> Found:
        """The cases with these sequences, or with those that the data set has if `modalities` is None.

        With `partial`, a case needs only one of them, and its `scans` are those that it has.
        """
        return find_cases(
            storage.absolute(data),
            labels=self.task,
            channels=self.channels,
            modalities=modalities,
            trust=self.trust,
            partial=partial,
        )
