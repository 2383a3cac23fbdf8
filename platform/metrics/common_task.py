"""The task in which masks of two tasks are compared."""

from dataclasses import dataclass

from omtseg.config.task import LabelClass, Region, Task
from omtseg.errors import InputError

_NAME_LENGTH = 60  # leaves room in a class's name to say whose it is


@dataclass(frozen=True)
class CommonTask:
    """`task` has the regions of both, under the reference's names, and only the classes that those tell apart.

    The two tuples give its class index for each class index of the reference's and of the prediction's task.
    """

    task: Task
    from_truth: tuple[int, ...]
    from_predicted: tuple[int, ...]


def common_task(truth: Task, predicted: Task) -> CommonTask:
    """Classes that lie in the same shared regions merge, and one that lies in none becomes background.

    Example:
        >>> from omtseg.config.schemes import SCHEMES
        >>> common = common_task(SCHEMES["brats2023"], SCHEMES["hd-glio"])
        >>> common.task.region_names, common.from_truth
        (('WT', 'ET'), (0, 1, 1, 2))
    """
    shared = truth.shared_regions(predicted)
    if not shared:
        raise InputError(
            f"The reference has the regions {', '.join(truth.region_names)} ({truth.name}), and the prediction "
            f"{', '.join(predicted.region_names)} ({predicted.name}), so none can be compared. Give regions that mean "
            "the same one name, in a file for --labels, or compare whole lesions with --labels binary."
        )
    true_members = _memberships(truth, list(shared))
    predicted_members = _memberships(predicted, list(shared.values()))
    groups = [member for member in dict.fromkeys([*true_members, *predicted_members]) if any(member)]
    classes = []
    for value, group in enumerate(groups, 1):
        task, members = (truth, true_members) if group in true_members else (predicted, predicted_members)
        merged = [kind for kind, member in zip(task.classes, members, strict=True) if member == group]
        name = merged[0].name if len(merged) == 1 else " or ".join(kind.name for kind in merged)[:_NAME_LENGTH]
        if len(merged) > 1 and len(groups) == 1:
            name = "tumour"
        elif task is not truth:
            name = f"{name[:_NAME_LENGTH]} of the prediction"
        classes.append(LabelClass(name=name, values=(value,), colour=merged[0].colour))
    regions = tuple(
        Region(name=name, classes=tuple(kind.name for kind, group in zip(classes, groups, strict=True) if group[place]))
        for place, name in enumerate(shared)
    )
    magnified = truth.magnified if truth.magnified in shared else regions[0].name
    index_of_group = {group: index for index, group in enumerate(groups, 1)}
    return CommonTask(
        Task(name=truth.name, classes=tuple(classes), regions=regions, magnified=magnified),
        from_truth=(0, *(index_of_group.get(member, 0) for member in true_members)),
        from_predicted=(0, *(index_of_group.get(member, 0) for member in predicted_members)),
    )


def _memberships(task: Task, regions: list[str]) -> list[tuple[bool, ...]]:
    """For each class, whether it lies in each of `regions`."""
    held = [task.indices(region) for region in regions]
    return [tuple(index in indices for indices in held) for index in range(1, len(task.classes) + 1)]
