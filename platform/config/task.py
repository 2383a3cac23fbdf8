"""`Task`: what is segmented, and from which sequences.

Inside the program a label is a uint8 *class index*: 0 is background, and i is `task.classes[i - 1]`. The values that
files store appear only where a file is read or written.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from omtseg.errors import InputError

Colour = tuple[int, int, int]

MAX_CLASSES = 32
MAX_REGIONS = 64
MAX_VALUE = 65_535
WHOLE_TUMOUR = "WT"

OEDEMA, NECROSIS, ENHANCING, CAVITY, CYST = "oedema", "non-enhancing core", "enhancing tumour", "cavity", "cyst"
# The names under which people list the tissues that omtseg knows, in lower case and with single spaces.
_ENHANCES = r"((gd|gadolinium|contrast) ?)?enhanc(ing|ed|ement)"
_TISSUE_NAMES = {
    OEDEMA: (
        r"(peritumou?ral |vasogenic )?o?edema(tous( invaded| infiltrated)?( tissue)?)?|ed|snfh"
        r"|surrounding non ?enhancing flair hyperintensity"
    ),
    NECROSIS: (
        rf"necrosis|(necrotic|(necrotic (and )?)?no[nt] ?{_ENHANCES})( ?tumou?r)?( ?core)?|ncr( net)?|netc?|ncet"
    ),
    ENHANCING: rf"{_ENHANCES}( ?tumou?r| tissue| core)?|c?et",
    CAVITY: r"((resection|surgical) ?)?cavity|rc",
    CYST: r"cysts?|cystic( component)?|cc",
}
# Regions of a glioma, each under the tissue that no region inside it has.
_REGION_NAMES = {
    OEDEMA: r"whole( ?tumou?r)?|wt|(non ?enhancing )?(flair|t2( flair)?) (abnormality|hyperintensity)",
    NECROSIS: r"(tumou?r ?)?core|tc",
}
_FILLER = r"\d+|the|and|area|component|label|mask|part|portion|region|roi|seg|segment(ation)?|volume|final|manual"
_MAX_NAME_CHARACTERS = 80


class _Value(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


Name = Annotated[str, Field(min_length=1, max_length=_MAX_NAME_CHARACTERS, pattern=r"^[^\x00-\x1f]*$")]


class LabelClass(_Value):
    """One kind of labelled tissue. Any of `values` is read as it, and the first is written."""

    name: Name
    values: Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_VALUE)], ...], Field(min_length=1)]
    colour: Colour

    @property
    def tissue(self) -> str:
        """One spelling for the names that mean the same, by which the classes of two tasks are matched."""
        return tissue_named(self.name)


class Region(_Value):
    """A set of classes, by name, that a network predicts and that is measured and scored."""

    name: Name
    classes: Annotated[tuple[str, ...], Field(min_length=1)]


class Task(_Value):
    """The sequences, the classes and the regions of a segmentation. Regions may nest, overlap or be disjoint.

    Example:
        >>> from omtseg.config.schemes import SCHEMES
        >>> task = SCHEMES["brats2024"]
        >>> task.region_names
        ('WT', 'TC', 'ET', 'RC')
        >>> task.indices("TC")
        (2, 3)
    """

    name: Name  # of the label scheme, as tables and masks state it
    sequences: tuple[Name, ...] = ()  # in the networks' order. Empty where only the labels are known
    classes: Annotated[tuple[LabelClass, ...], Field(min_length=1, max_length=MAX_CLASSES)]
    regions: Annotated[tuple[Region, ...], Field(min_length=1, max_length=MAX_REGIONS)]
    magnified: str  # the region that Net0 finds and the second phase enlarges
    background: tuple[int, ...] = ()  # stored values, beside 0, that mean no class
    any_value: bool = False  # whether every other value is read as the first class
    absent: tuple[str, ...] = ()  # classes that no training case had, and that are never predicted

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        values = [*self.background, *(value for kind in self.classes for value in kind.values)]
        for what, items in (
            ("sequence", [name.casefold() for name in self.sequences]),
            ("class", [kind.tissue for kind in self.classes]),
            ("region", [name.casefold() for name in self.region_names]),
            ("value", values),
        ):
            if twice := [item for item, count in Counter(items).items() if count > 1]:
                raise ValueError(f"the {what} {twice[0]} is listed twice")
        for region in self.regions:
            if unknown := [name for name in region.classes if name not in self.class_names]:
                raise ValueError(f"the region {region.name} holds {unknown[0]}, which is not among the classes")
        if self.magnified not in self.region_names:
            raise ValueError(f"{self.magnified}, the region to magnify, is not among the regions")
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(kind.name for kind in self.classes)

    @property
    def region_names(self) -> tuple[str, ...]:
        return tuple(region.name for region in self.regions)

    @property
    def index_of_value(self) -> dict[int, int]:
        """The class index of each stored value that the task lists."""
        listed = {value: index for index, kind in enumerate(self.classes, 1) for value in kind.values}
        return dict.fromkeys((0, *self.background), 0) | listed

    @property
    def written_values(self) -> tuple[int, ...]:
        """The stored value of each class index."""
        return (0, *(kind.values[0] for kind in self.classes))

    @property
    def tissue_of_value(self) -> dict[int, str]:
        return {value: kind.tissue for kind in self.classes for value in kind.values}

    @property
    def tissues_of_region(self) -> dict[str, set[str]]:
        return {region.name: set(map(tissue_named, region.classes)) for region in self.regions}

    def index_of_tissue(self, tissue: str) -> int | None:
        return next((index for index, kind in enumerate(self.classes, 1) if kind.tissue == tissue), None)

    def indices(self, region: str) -> tuple[int, ...]:
        """The class indices of a region, in rising order."""
        members = self.regions[self.region_names.index(region)].classes
        return tuple(index for index, name in enumerate(self.class_names, 1) if name in members)

    def with_sequences(self, sequences: Iterable[str]) -> "Task":
        return Task.model_validate(dict(self) | {"sequences": tuple(sequences)})

    def limited_to(self, present: Iterable[str]) -> "Task":
        """The task of a model that has seen only these classes. A region with none of them is left out."""
        seen = set(present) & set(self.class_names)
        regions = tuple(region for region in self.regions if seen.intersection(region.classes))
        if not regions:
            raise InputError("Every training label is empty, so there is nothing to learn. Check the label files.")
        names = [region.name for region in regions]
        absent = tuple(name for name in self.class_names if name not in seen)
        magnified = self.magnified if self.magnified in names else names[0]
        return self.model_copy(update={"regions": regions, "absent": absent, "magnified": magnified})

    def shared_regions(self, other: "Task") -> dict[str, str]:
        """The regions that both tasks have, as this task's name and the other's.

        Regions of the same tissues match first, and then those of one name. Two that each stand for the whole lesion
        match too, unless both list known tissues, which then differ.
        """
        own, theirs = self.tissues_of_region, other.tissues_of_region
        wholes = (self._whole_region(), other._whole_region())
        ranked = []
        for pair in itertools.product(own, theirs):
            tissues = own[pair[0]], theirs[pair[1]]
            same_tissues, same_name = tissues[0] == tissues[1], pair[0].casefold() == pair[1].casefold()
            if same_tissues or same_name or (pair == wholes and not set.union(*tissues) <= _TISSUE_NAMES.keys()):
                ranked.append((not same_tissues, not same_name, pair))
        shared: dict[str, str] = {}
        for *_, (name, their_name) in sorted(ranked):
            if their_name not in shared.values():
                shared.setdefault(name, their_name)
        return {name: shared[name] for name in self.region_names if name in shared}

    def indices_in(self, other: "Task") -> tuple[int | None, ...]:
        """The other task's class index for each of this one's, or None where it has no such class.

        A class that it lacks by name goes to its one class that lies in the same shared regions, if there is one.
        """
        shared = self.shared_regions(other)
        indices: list[int | None] = [0]
        for index, kind in enumerate(self.classes, 1):
            within = {theirs for own, theirs in shared.items() if index in self.indices(own)}
            alike = [
                candidate
                for candidate in range(1, len(other.classes) + 1)
                if within and within == {theirs for theirs in shared.values() if candidate in other.indices(theirs)}
            ]
            indices.append(other.index_of_tissue(kind.tissue) or (alike[0] if len(alike) == 1 else None))
        return tuple(indices)

    def learned(self) -> dict[str, Any]:
        """What a network's outputs mean, as JSON values. Stored values, colours and spellings play no part."""
        return {
            "classes": [kind.tissue for kind in self.classes],
            "regions": {name: self.indices(name) for name in self.region_names},
            "order": self.region_names,
            "magnified": self.magnified,
            "absent": [tissue_named(name) for name in self.absent],
        }

    def _whole_region(self) -> str | None:
        whole = (name for name in self.region_names if len(self.indices(name)) == len(self.classes))
        return WHOLE_TUMOUR if WHOLE_TUMOUR in self.region_names else next(whole, None)


@lru_cache(maxsize=1024)
def tissue_named(name: str) -> str:
    words = " ".join(re.split(r"[\s_/-]+", name.casefold().strip()))
    return next((tissue for tissue, pattern in _TISSUE_NAMES.items() if re.fullmatch(pattern, words)), words)


def glioma_tissue_named(name: str) -> str | None:
    """The tissue that a whole name stands for in a glioma. That of a region is the one which no region inside it has.

    Filler words and synonyms may be added. Any other word could change the meaning, and makes the name unknown.

    Example:
        >>> [glioma_tissue_named(name) for name in ("Edema region (ED)", "tumor core", "enhancing, no necrosis")]
        ['oedema', 'non-enhancing core', None]
    """
    if len(name) > _MAX_NAME_CHARACTERS:
        return None
    words = _telling_words(name)
    for tissue, pattern in (*_TISSUE_NAMES.items(), *_REGION_NAMES.items()):
        if re.fullmatch(rf"(tumou?r )?(({pattern}) )+(tumou?r |tissue )?", f"{words} "):
            return tissue
    return None


def mentions_glioma_tissue(name: str) -> bool:
    """Whether any words of `name` are those of a tissue or a region, whatever the rest makes of them."""
    any_name = "|".join((*_TISSUE_NAMES.values(), *_REGION_NAMES.values()))
    return bool(re.search(rf"\b({any_name})\b|enhanc|necro|edem", _telling_words(name)))


def _telling_words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[a-zA-Z]{2})(?=\d)", " ", name)  # as in WholeTumor2
    return " ".join(word for word in re.findall(r"[^\W_]+", spaced.casefold()) if not re.fullmatch(_FILLER, word))


def completed_regions(classes: Sequence[LabelClass], regions: Sequence[Region]) -> tuple[Region, ...]:
    """`regions`, and one more for each class that they would not tell from another class or from background."""
    completed = list(regions)
    seen: set[tuple[bool, ...]] = {(False,) * len(regions)}
    for kind in classes:
        if (membership := tuple(kind.name in region.classes for region in regions)) in seen:
            taken = {region.name.casefold() for region in completed}
            name = f"{kind.name} alone" if kind.name.casefold() in taken else kind.name
            completed.append(Region(name=name, classes=(kind.name,)))
        seen.add(membership)
    return tuple(completed)
