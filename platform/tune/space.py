"""A search space: which settings a sweep varies, and over what."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from omtseg import storage
from omtseg.config import layers
from omtseg.config.limits import MAX_SPACE_OPTIONS, MAX_YAML_BYTES
from omtseg.config.yaml_text import load_mapping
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
        if self.kind in LISTS:
            return float(len(self.values))
        low, high = self.values
        return math.inf if low <= 0 <= high else float(abs(_four_figure_rank(high) - _four_figure_rank(low)) + 1)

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


def _four_figure_rank(value: float) -> int:
    """The place of |value| among the numbers of four figures, of which each power of ten has 9,000."""
    figures, exponent = f"{abs(value):.3e}".replace(".", "").split("e")
    return 9000 * int(exponent) + int(figures)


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

    def grid_point(self, number: int) -> Values:
        """The `grid` keys' values in this trial. The last key changes fastest, and the grid repeats after its end."""
        point: Values = {}
        for key, domain in reversed(self.domains.items()):
            if domain.kind == "grid":
                number, place = divmod(number, len(domain.values))
                point[key] = domain.values[place]
        return point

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
        if source in space_names():
            text = (_SHIPPED / f"{source}.yaml").read_bytes()
        else:
            text = storage.read_bytes(storage.absolute(source), MAX_YAML_BYTES + 1)
    except FileNotFoundError:
        raise InputError(
            f"There is no space file {source}. Give a path, or one of {', '.join(space_names())}."
        ) from None
    domains: dict[str, Domain] = {}
    options = 0
    for key, domain in _domains(load_mapping(text, source), "", source):
        if key in domains:
            raise InputError(f"In {source}, {key} is written twice. Join the two, or remove one.")
        domains[key] = domain
        options += len(domain.values)
        _check_options(options, source)
    if not domains:
        raise InputError(f"{source} varies no setting. Add a line such as `omt.dilation: {{grid: [3, 5, 7]}}`.")
    space = Space(domains)
    for values in space.extremes():
        layers.check_distinct(values, source)
    return space


def _check_options(count: int, subject: str) -> None:
    if count > MAX_SPACE_OPTIONS:
        raise InputError(f"{subject} lists over the limit of {MAX_SPACE_OPTIONS} values. Use a range, such as uniform.")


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
    _check_options(len(values), subject)
    if kind in LISTS:
        options = json.loads(json.dumps(values, default=str))  # as a trial's file will hold them
        if any(option in options[:place] for place, option in enumerate(options)):
            raise InputError(f"{subject} holds a value twice. Remove one.")
        return Domain(kind, tuple(options))
    try:
        low, high = (float(value) for value in values)  # YAML reads 1e-4 as text
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{subject} must be two numbers, [low, high].") from None
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{subject} must run from a lower number to a higher one, but it is {values}.")
    if kind == "loguniform" and low <= 0:
        raise InputError(f"{subject} must start above 0. Use uniform for a range that includes 0.")
    if kind == "integer" and not (low.is_integer() and high.is_integer()):
        raise InputError(f"{subject} must be two whole numbers.")
    return Domain(kind, (int(low), int(high)) if kind == "integer" else (low, high))
