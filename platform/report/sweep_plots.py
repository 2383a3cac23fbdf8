"""A sweep's score against each setting that it varied, laid out for the page's inline SVG."""

import itertools
import math
from dataclasses import dataclass

from omtseg.report.curves import BOTTOM, LEFT, RIGHT, TOP, place, round_ticks
from omtseg.report.saved import Row, number, numbers

LOG_RATIO = 30  # of the highest value to the lowest, from which the axis is logarithmic
MAX_TICKS = 12
_AXIS_CHARACTERS = 70  # what fits under a plot
# The scores' area. Beneath it is a strip for the trials that have no score.
_LEFT, _RIGHT, _BOTTOM = LEFT + 18, RIGHT - 18, BOTTOM - 22


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    kind: str  # best, finished or unscored
    label: str


@dataclass(frozen=True)
class ScorePlot:
    """Positions are in view-box units, and ticks are (position, label). `key` spells out labels that were too long."""

    setting: str
    is_logarithmic: bool
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    key: dict[str, str]


def varied_settings(trials: list[Row]) -> list[str]:
    """The columns of trials.csv that are settings, and in which the trials differ."""
    after_epochs = list(itertools.dropwhile(lambda column: column != "epochs", trials[0] if trials else ()))[1:]
    settings = [column for column in after_epochs if column != "message" and not column.startswith("dice_")]
    return [column for column in settings if len({row.get(column) for row in trials}) > 1]


def trial_values(trials: list[Row]) -> dict[str, str]:
    """What sets each trial apart, by its number."""
    settings = varied_settings(trials)
    return {row.get("trial", ""): ", ".join(f"{key}={row[key]}" for key in settings if row.get(key)) for row in trials}


def score_plots(ranked_trials: list[Row]) -> list[ScorePlot]:
    if not numbers(ranked_trials, "dice"):
        return []
    return [_plot(ranked_trials, setting) for setting in varied_settings(ranked_trials)]


def _plot(ranked_trials: list[Row], setting: str) -> ScorePlot:
    trials = [row for row in ranked_trials if row.get(setting)]
    cells = list(dict.fromkeys(row[setting] for row in sorted(trials, key=lambda row: number(row.get("trial")) or 0)))
    values = numbers([{setting: cell} for cell in cells], setting)
    is_numeric = len(values) == len(cells)
    is_logarithmic = is_numeric and min(values) > 0 and max(values) >= LOG_RATIO * min(values)
    key: dict[str, str] = {}
    if is_logarithmic:
        values = [math.log10(value) for value in values]
        ticks = round_ticks(values, smallest_step=1)
        labels = [f"{10**tick:g}" for tick in ticks]
    elif is_numeric:
        ticks = round_ticks(values, smallest_step=1 if all(value.is_integer() for value in values) else 1e-12)
        labels = [f"{tick:g}" for tick in ticks]
    else:
        values = [float(index) for index in range(len(cells))]
        if len(cells) * (max(map(len, cells)) + 2) > _AXIS_CHARACTERS:
            key = {f"#{index + 1}": cell for index, cell in enumerate(cells)}
        every = math.ceil(len(cells) / MAX_TICKS)
        ticks, labels = values[::every], list(key or cells)[::every]
    x_range = ticks if is_numeric else [-0.5, len(cells) - 0.5]
    x_of = {cell: place(value, x_range, _LEFT, _RIGHT) for cell, value in zip(cells, values, strict=True)}
    y_ticks = round_ticks(numbers(ranked_trials, "dice"), smallest_step=0.001)

    dots = []
    for row in reversed(trials):  # the best is drawn last, on top
        label = f"trial {row.get('trial')}, {setting}={row[setting]}"
        if (dice := number(row.get("dice"))) is None:
            dots.append(Dot(x_of[row[setting]], BOTTOM - 6, "unscored", f"{label}: {row.get('status')}"))
        else:
            kind = "best" if row is ranked_trials[0] else "finished"
            dots.append(Dot(x_of[row[setting]], place(dice, y_ticks, _BOTTOM, TOP), kind, f"{label}: Dice {dice:.4f}"))
    return ScorePlot(
        setting=setting,
        is_logarithmic=is_logarithmic,
        dots=dots,
        x_ticks=[(place(tick, x_range, _LEFT, _RIGHT), label) for tick, label in zip(ticks, labels, strict=True)],
        y_ticks=[(place(tick, y_ticks, _BOTTOM, TOP), f"{tick:g}") for tick in y_ticks],
        key=key,
    )
