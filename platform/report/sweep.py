"""The part of a page on a sweep: its trials, and their score against each setting that they vary."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from omtseg.report.blocks import Section, Tile, render, table, text
from omtseg.report.charts import AXIS_CHARACTERS, BOTTOM, LEFT, MAX_TICKS, RIGHT, TOP, place, round_ticks
from omtseg.report.saved import Row, Saved, grouped, number, numbers

LOG_RATIO = 30  # of the highest value to the lowest, from which the axis is logarithmic
# The scores' area. Beneath it is a strip for the trials that have no score.
_LEFT, _RIGHT, _BOTTOM = LEFT + 18, RIGHT - 18, BOTTOM - 22
_MEANINGS = {
    "status": "A stopped trial was behind the others part of the way through. Only a finished one has a Dice",
    "dice": "The mean Dice of the regions over the validation cases, by which the trials are ranked",
    "epochs": "How many epochs the main network ran",
    "message": "Why the trial failed, or its last score before it was stopped",
}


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


def ranked_trials(saved: Saved) -> list[Row]:
    """Best first, and last those with no score."""
    return sorted(saved.rows("trials.csv"), key=lambda row: -max(numbers([row], "dice"), default=-1))


def tiles(trials: list[Row]) -> Iterator[Tile]:
    for best in numbers(trials[:1], "dice"):
        yield Tile("Best Dice", f"{best:.3f}", f"trial {trials[0].get('trial')}")
    if trials:
        states = ", ".join(f"{len(rows)} {status}" for status, rows in grouped(trials, "status").items())
        yield Tile("Trials", str(len(trials)), states)


def sections(trials: list[Row], best_yaml: str) -> Iterator[Section]:
    if trials:
        settings = swept_settings(trials)
        meanings = _MEANINGS | dict.fromkeys(settings, "A setting that the sweep chose for the trial")
        caption = "The best trial is first."
        yield table("trials", "Trials", caption, trials, meanings=meanings, settings=settings)
    if plots := score_plots(trials):
        caption = (
            "Each dot is a finished trial's validation Dice, and the large one is the best. The rings along the "
            "bottom are trials with no score: stopped, failed or still running."
        ) + " The other settings vary from dot to dot too." * (len(plots) > 1)
        yield Section("swept", "Score by setting", caption, render("sweep_plots.html", plots=plots))
    if best_yaml:
        yield text(
            "best", "Best settings", "These are in best.yaml, which omtseg train --config takes.", best_yaml, code=True
        )


def swept_settings(trials: list[Row]) -> list[str]:
    """The columns of trials.csv that are settings."""
    after_epochs = list(itertools.dropwhile(lambda column: column != "epochs", trials[0] if trials else ()))[1:]
    return [column for column in after_epochs if column != "message" and not column.startswith("dice_")]


def varied_settings(trials: list[Row]) -> list[str]:
    return [column for column in swept_settings(trials) if len({row.get(column) for row in trials}) > 1]


def trial_values(trials: list[Row]) -> dict[str, str]:
    """What sets each trial apart, by its number."""
    settings = varied_settings(trials)
    return {row.get("trial", ""): ", ".join(f"{key}={row[key]}" for key in settings if row.get(key)) for row in trials}


def score_plots(ranked: list[Row]) -> list[ScorePlot]:
    if not numbers(ranked, "dice"):
        return []
    return [_plot(ranked, setting) for setting in varied_settings(ranked)]


def _plot(ranked: list[Row], setting: str) -> ScorePlot:
    trials = [row for row in ranked if row.get(setting)]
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
        if len(cells) * (max(map(len, cells)) + 2) > AXIS_CHARACTERS:
            key = {f"#{index + 1}": cell for index, cell in enumerate(cells)}
        every = math.ceil(len(cells) / MAX_TICKS)
        ticks, labels = values[::every], list(key or cells)[::every]
    x_range = ticks if is_numeric else [-0.5, len(cells) - 0.5]
    x_of = {cell: place(value, x_range, _LEFT, _RIGHT) for cell, value in zip(cells, values, strict=True)}
    y_ticks = round_ticks(numbers(ranked, "dice"), smallest_step=0.001)

    dots = []
    for row in reversed(trials):  # the best is drawn last, on top
        label = f"trial {row.get('trial')}, {setting}={row[setting]}"
        if (dice := number(row.get("dice"))) is None:
            dots.append(Dot(x_of[row[setting]], BOTTOM - 6, "unscored", f"{label}: {row.get('status')}"))
        else:
            kind = "best" if row is ranked[0] else "finished"
            dots.append(Dot(x_of[row[setting]], place(dice, y_ticks, _BOTTOM, TOP), kind, f"{label}: Dice {dice:.4f}"))
    return ScorePlot(
        setting=setting,
        is_logarithmic=is_logarithmic,
        dots=dots,
        x_ticks=[(place(tick, x_range, _LEFT, _RIGHT), label) for tick, label in zip(ticks, labels, strict=True)],
        y_ticks=[(place(tick, y_ticks, _BOTTOM, TOP), f"{tick:g}") for tick in y_ticks],
        key=key,
    )
