"""What `--labels` names: a built-in scheme, or a file that describes the task."""

from omtseg.config.schemes import SCHEMES
from omtseg.config.task import Task
from omtseg.errors import InputError


def task_named(labels: str | Task) -> Task:
    if isinstance(labels, Task):
        return labels
    if labels not in SCHEMES:
        raise InputError(f"'{labels}' is not a label scheme. --labels takes one of {', '.join(SCHEMES)}.")
    return SCHEMES[labels]
