"""The tasks that `--labels` knows by name, tasks built from a description, and the pooling of several."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from omtseg.config.task import (
    CAVITY,
    CYST,
    ENHANCING,
    NECROSIS,
    OEDEMA,
    WHOLE_TUMOUR,
    Colour,
    LabelClass,
    Region,
    Task,
    completed_regions,
    tissue_named,
)
from omtseg.errors import InputError

CUSTOM = "custom"

_TISSUE_COLOURS: dict[str, Colour] = {
    OEDEMA: (46, 196, 182),
    NECROSIS: (214, 72, 160),
    ENHANCING: (255, 209, 70),
    CAVITY: (86, 140, 255),
    CYST: (170, 226, 90),
}
_OTHER_COLOURS: list[Colour] = [
    *((255, 122, 69), (86, 180, 233), (190, 130, 255), (120, 214, 110)),
    *((255, 150, 190), (230, 220, 150), (225, 60, 70), (0, 150, 130)),
]


def build_task(
    name: str,
    classes: Mapping[str, int | Sequence[int]],
    regions: Mapping[str, Sequence[str]] | None = None,
    *,
    magnified: str | None = None,
    colours: Mapping[str, Colour] | None = None,
    **more: Any,
) -> Task:
    """A task from each class's stored values and each region's classes. Raises ValueError if they disagree.

    Without `regions`, each class is one, and so is their union. The region with the most classes is magnified.

    Example:
        >>> build_task("mine", {"lesion": 1, "necrosis": 7}).region_names
        ('WT', 'lesion', 'necrosis')
    """
    spare = itertools.cycle(_OTHER_COLOURS)
    try:
        kinds = [
            LabelClass(
                name=kind,
                values=tuple(values) if isinstance(values, Sequence) else (values,),
                colour=(colours or {}).get(kind) or _TISSUE_COLOURS.get(tissue_named(kind)) or next(spare),
            )
            for kind, values in classes.items()
        ]
        if not regions:
            regions = {WHOLE_TUMOUR: list(classes)} if len(classes) > 1 else {}
            regions |= {kind: [kind] for kind in classes if kind not in regions}
        sets = completed_regions(kinds, [Region(name=key, classes=tuple(held)) for key, held in regions.items()])
        largest = max(sets, key=lambda region: len(region.classes)).name if sets else ""
        return Task(name=name, classes=tuple(kinds), regions=sets, magnified=magnified or largest, **more)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise ValueError(str(fault["ctx"]["error"])) from None
        if fault["type"] == "too_long":
            raise ValueError(f"a task may have up to {fault['ctx']['max_length']} {fault['loc'][0]}") from None
        raise ValueError(f"{fault['input']!r:.80} cannot be among the {fault['loc'][0]}: {fault['msg']}") from None


def _glioma(name: str, oedema: int, necrosis: int, enhancing: int, *, cavity: int = 0, cyst: int = 0) -> Task:
    classes = {OEDEMA: oedema, NECROSIS: necrosis, ENHANCING: enhancing}
    core = [NECROSIS, ENHANCING, *([CYST] if cyst else [])]
    regions = {WHOLE_TUMOUR: [OEDEMA, *core], "TC": core, "ET": [ENHANCING]}
    if cyst:
        classes[CYST], regions["CC"] = cyst, [CYST]
    if cavity:
        classes[CAVITY], regions["RC"] = cavity, [CAVITY]
    return build_task(name, classes, regions)


SCHEMES = {
    task.name: task
    for task in (
        _glioma("brats2021", oedema=2, necrosis=1, enhancing=4),
        _glioma("brats2023", oedema=2, necrosis=1, enhancing=3),
        _glioma("brats2024", oedema=2, necrosis=1, enhancing=3, cavity=4),
        _glioma("brats2024-ped", oedema=4, necrosis=2, enhancing=1, cyst=3),
        _glioma("msd", oedema=1, necrosis=2, enhancing=3),
        _glioma("lumiere", oedema=3, necrosis=2, enhancing=1),
        build_task(
            "hd-glio",
            {"FLAIR abnormality": 1, ENHANCING: 2},
            {WHOLE_TUMOUR: ["FLAIR abnormality", ENHANCING], "ET": [ENHANCING]},
        ),
        build_task("binary", {"tumour": 1}, {WHOLE_TUMOUR: ["tumour"]}, any_value=True),
    )
}
GLIOMA = SCHEMES["brats2023"]  # the scheme of pooled releases


def is_glioma(task: Task) -> bool:
    """Whether the task has BraTS's three tissues, and so is expected to come with BraTS's four sequences."""
    return all(task.index_of_tissue(tissue) for tissue in (OEDEMA, NECROSIS, ENHANCING))


def first_release_task(scheme: str, sequences: Iterable[str]) -> Task:
    """What a model of format 1 segments: three tissues, whatever else its scheme has, in that scheme's values."""
    values = SCHEMES[scheme].written_values
    return _glioma(scheme, oedema=values[1], necrosis=values[2], enhancing=values[3]).with_sequences(sequences)


def task_key(task: Task) -> dict[str, Any] | None:
    """What a task adds to the name of a stage or a model. BraTS's three tissues add nothing, as in format 1."""
    if task.learned() == GLIOMA.learned():
        return None
    # By their own names, since the list of known tissues may grow.
    return task.learned() | {"classes": task.class_names, "absent": task.absent}


def with_all_classes(task: Task, others: Iterable[Task] = ()) -> Task:
    """Undo `Task.limited_to`. Lost regions come from the whole task, if that is built in or among `others`."""
    if not task.absent:
        return task
    whole = [other for other in (*others, *SCHEMES.values()) if not other.absent and other.classes == task.classes]
    regions = completed_regions(task.classes, task.regions)
    rebuilt = task.model_copy(update={"absent": (), "regions": regions})
    return min(whole, key=lambda other: (other.name != task.name, other.model_dump_json()), default=rebuilt)


def pooled(tasks: Iterable[Task]) -> Task:
    """One task for labels of several schemes. Releases of BraTS pool, and so do schemes that differ only in values."""
    given = set(tasks)
    distinct = sorted(
        {with_all_classes(task, given) for task in given},
        key=lambda task: (-len(task.classes), task.name, task.written_values, task.model_dump_json()),
    )
    widest = distinct[0]
    if len(distinct) == 1:
        return widest
    if all(task.learned() == GLIOMA.learned() for task in distinct):
        return GLIOMA
    if all(task.name in SCHEMES and is_glioma(task) for task in distinct):
        both = all(any(task.index_of_tissue(tissue) for task in distinct) for tissue in (CAVITY, CYST))
        return _glioma(CUSTOM, oedema=2, necrosis=1, enhancing=3, cavity=4, cyst=5) if both else widest
    if other := next((task for task in distinct if _meaning(task) != _meaning(widest)), None):
        raise InputError(
            f"The labels are of different tasks: some have {', '.join(widest.class_names)} ({widest.name}), and "
            f"others {', '.join(other.class_names)} ({other.name}). Train on one kind, or name one for all with "
            "--labels, such as --labels binary."
        )
    return widest


def glioma_with(tissues: Iterable[str]) -> Task:
    """The task with BraTS's three tissues, and with a cavity or a cyst if that is among `tissues`."""
    further = {CAVITY: SCHEMES["brats2024"], CYST: SCHEMES["brats2024-ped"]}
    return pooled(further.get(tissue, GLIOMA) for tissue in tissues)


def _meaning(task: Task) -> dict[str, set[str]]:
    return {region.casefold(): tissues for region, tissues in task.tissues_of_region.items()}
