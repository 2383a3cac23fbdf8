"""Between the values that label files store, and the class indices of a `Task` that labels are inside the program."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from omtseg.config.schemes import SCHEMES
from omtseg.config.task import Task
from omtseg.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Labels = NDArray[np.uint8]


def to_classes(values: NDArray[Any], task: Task | None, source: str = "The label volume") -> Labels:
    """Class indices from stored values of any numeric type. Errors call the volume `source`.

    A value that the task lacks is refused, and so is an unknown task unless the volume is empty.
    """
    labelled = values != 0
    found = values[labelled]
    if found.dtype.kind == "f" and not _stands_for_whole_numbers(found):
        raise InputError(
            f"{source} holds fractions or NaNs, so it is not a label map. "
            "If it was resampled, resample the original again with nearest-neighbour interpolation."
        )
    whole = np.rint(found) if found.dtype.kind == "f" else found
    distinct = np.unique(whole)
    present = [int(value) for value in distinct]
    table = task.index_of_value if task else {0: 0}
    if task and task.any_value:
        table = {value: 1 for value in present if value > 0} | table
    if stray := [value for value in present if value not in table]:
        raise _stray_values(source, task, present, stray, count=int(np.count_nonzero(np.isin(whole, stray))))
    labels = np.zeros(values.shape, np.uint8)
    labels[labelled] = np.array([table[value] for value in present], np.uint8)[distinct.searchsorted(whole)]
    return labels


def _stray_values(source: str, task: Task | None, present: list[int], stray: list[int], count: int) -> InputError:
    fitting = [name for name, other in SCHEMES.items() if set(present) <= other.index_of_value.keys()]
    remedy = f"Say which it is with --labels SCHEME (these values fit {', '.join(fitting)})" if fitting else ""
    remedy += ", or name" if fitting else "Correct the file, or name"
    remedy += " its classes in a file for --labels. With --labels binary, every value above 0 is tumour."
    listed = ", ".join(map(str, stray[:8])) + (", …" if len(stray) > 8 else "")
    if task is None:
        return InputError(f"{source} holds the values {listed}, and nothing names its label scheme. {remedy}")
    return InputError(f"{source} has {count:,} voxels labelled {listed}, which the scheme {task.name} lacks. {remedy}")


def _stands_for_whole_numbers(values: NDArray[Any]) -> bool:
    """A file's scale factor can turn 1 into 0.988, but in every voxel alike. Interpolation makes many such values."""
    distinct = np.unique(values)
    if not np.isfinite(distinct).all():
        return False
    errors = np.abs(distinct - np.rint(distinct))
    one_each = len(np.unique(np.rint(distinct))) == len(distinct)
    return bool((errors < (0.1 if one_each else 0.01)).all())


def looks_binary(values: NDArray[Any]) -> bool:
    """Whether every labelled voxel is 1, or every one is 255, as tools write a mask of one class."""
    found = values[values != 0]
    return bool(found.size) and any((np.rint(found) == value).all() for value in (1, 255))


def to_values(labels: NDArray[Any], task: Task) -> NDArray[Any]:
    """The values that the task's files store, as uint8, or as uint16 if it has one above 255."""
    return np.array(task.written_values, np.min_scalar_type(max(task.written_values))).take(labels)


def in_task(labels: Labels, source: Task, target: Task) -> Labels:
    """Class indices of `source` as those of `target`. A class that the target lacks becomes background."""
    indices = [index or 0 for index in source.indices_in(target)]
    return labels if indices == list(range(len(indices))) else np.array(indices, np.uint8).take(labels)


def in_region[Array: (NDArray[Any], Tensor)](labels: Array, indices: Sequence[int]) -> Array:
    """Where an array or a tensor holds one of the rising class `indices`. Comparing is quicker than a lookup."""
    if len(indices) > 1 and indices[-1] - indices[0] + 1 == len(indices):
        inside: Any = labels >= indices[0]
        inside &= labels <= indices[-1]
    else:
        inside = labels == indices[0]
        for index in indices[1:]:
            inside |= labels == index
    return inside  # type: ignore[no-any-return]


def count_classes(labels: Labels, task: Task) -> tuple[int, ...]:
    """The voxels of each of the task's classes, without the background."""
    return tuple(int(np.count_nonzero(labels == index)) for index in range(1, len(task.classes) + 1))


def by_region[Amount: (int, float)](by_class: Sequence[Amount], task: Task) -> dict[str, Amount]:
    """Each region's total, from an amount for each class."""
    return {name: sum(by_class[index - 1] for index in task.indices(name)) for name in task.region_names}


def volume_column(region: str) -> str:
    """The column of cases.csv that holds a region's volume."""
    name = region.lower()
    # removed_ml and et_removed_ml are other columns.
    return f"{name}_region_ml" if re.fullmatch(r"(et_)?removed(_region)*", name) else f"{name}_ml"
