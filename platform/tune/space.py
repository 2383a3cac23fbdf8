"""A search space: which settings a sweep varies, and over what."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from omtseg.config import layers
from omtseg.data import storage
from omtseg.errors import InputError

Values = dict[str, Any]  # one trial's value for each key

LISTS = ("grid", "choice")
RANGES = ("uniform", "loguniform", "integer")
_SHIPPED = resources.files("omtseg.tune") / "spaces"


@dataclass(frozen=True)
class Domain:
    """`values` are the options of a list, or the two ends of a range. Both ends belong to it."""

    kind: str
    values: tuple[Any, ...]

    @property
    def size(self) -> float:
        if self.kind == "integer":
            return float(self.values[1] - self.values[0] + 1)
        return len(self.values) if self.kind in LISTS else math.inf

    def draw(self, rng: random.Random) -> Any:
        if self.kind in LISTS:
            return rng.choice(self.values)
        low, high = self.values
        if self.kind == "integer":
            return rng.randint(low, high)
        if self.kind == "uniform":
            return self.rounded(rng.uniform(low, high))
        return self.rounded(math.exp(rng.uniform(math.log(low), math.log(high))))

    def rounded(self, value: float) -> float:
        """To four figures, so that a table shows the very value that was tried."""
        return float(min(max(float(f"{value:.4g}"), self.values[0]), self.values[1]))


@dataclass(frozen=True)
class Space:
    domains: dict[str, Domain]

    @property
    def size(self) -> float:
        return math.prod(domain.size for domain in self.domains.values())

    @property
    def grid_size(self) -> int:
        """The number of combinations of the `grid` keys, or 0 if there is no such key."""
        sizes = [len(domain.values) for domain in self.domains.values() if domain.kind == "grid"]
        return math.prod(sizes) if sizes else 0

    def grid(self) -> Iterator[Values]:
        grids = {key: domain.values for key, domain in self.domains.items() if domain.kind == "grid"}
        return (dict(zip(grids, point, strict=True)) for point in itertools.product(*grids.values()))

    def draw(self, rng: random.Random) -> Values:
        return {key: domain.draw(rng) for key, domain in self.domains.items()}

    def extremes(self) -> Iterator[Values]:
        """Points that between them hold every option, and both ends of every range."""
        usual = self.draw(random.Random(0))
        return (usual | {key: value} for key, domain in self.domains.items() for value in domain.values)


def space_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED.iterdir())


def read_space(source: str) -> Space:
    """The shipped space of this name, or else the YAML file at this path."""
    try:
        shipped = source in space_names()
        text = (_SHIPPED / f"{source}.yaml").read_bytes() if shipped else storage.read_bytes(storage.absolute(source))
    except FileNotFoundError:
        raise InputError(
            f"There is no space file {source}. Give a path, or one of {', '.join(space_names())}."
        ) from None
    domains = dict(_domains(layers.parse_yaml(text, source), "", source))
    if not domains:
        raise InputError(f"{source} varies no setting. Add a line such as `omt.dilation: {{grid: [3, 5, 7]}}`.")
    return Space(domains)


def _domains(tree: Mapping[str, Any], prefix: str, source: str) -> Iterator[tuple[str, Domain]]:
    for name, entry in tree.items():
        key = f"{prefix}{name}"
        if isinstance(entry, dict) and len(entry) == 1 and (kind := next(iter(entry))) in LISTS + RANGES:
            yield key, _domain(kind, entry[kind], f"In {source}, the {kind} of {key}")
        elif isinstance(entry, dict) and entry and all(isinstance(inner, dict) for inner in entry.values()):
            yield from _domains(entry, f"{key}.", source)
        else:
            raise InputError(
                f"In {source}, {key} has no domain. Write it as `{key}: {{KIND: [...]}}`, where KIND is one of "
                f"{', '.join(LISTS + RANGES)}. A grid of one value fixes a setting."
            )


def _domain(kind: str, values: Any, subject: str) -> Domain:
    if not (isinstance(values, list) and values):
        raise InputError(f"{subject} must be a list in square brackets, and not an empty one.")
    if kind in LISTS:
        options = json.loads(json.dumps(values, default=str))  # as a trial's file will hold them
        if any(option in options[:place] for place, option in enumerate(options)):
            raise InputError(f"{subject} holds a value twice. Remove one.")
        return Domain(kind, tuple(options))
    try:
        low, high = (float(value) for value in values)  # YAML reads 1e-4 as text
    except (TypeError, ValueError):
        raise InputError(f"{subject} must be two numbers, [low, high].") from None
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{subject} must run from a lower number to a higher one, but it is {values}.")
    if kind == "loguniform" and low <= 0:
        raise InputError(f"{subject} must start above 0. Use uniform for a range that includes 0.")
    if kind == "integer" and not (low.is_integer() and high.is_integer()):
        raise InputError(f"{subject} must be two whole numbers.")
    return Domain(kind, (int(low), int(high)) if kind == "integer" else (low, high))
