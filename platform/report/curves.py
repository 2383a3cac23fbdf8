"""Learning curves, laid out for the page's inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omtseg.report.saved import Row, grouped, number

Points = list[tuple[float, float]]

# The plotting area inside the SVG's 520 × 270 view box.
LEFT, RIGHT, TOP, BOTTOM = 52, 506, 12, 228
MAX_LINES = 10
_MAX_POINTS = 300
_NETWORKS = {"net0": "Net0", "main": "Main network"}


@dataclass(frozen=True)
class Chart:
    """Positions are in view-box units. `lines` maps a name to SVG points, and ticks are (position, label)."""

    title: str
    lines: dict[str, str]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    omitted: int


def learning_curves(history: list[Row], ranked_trials: Mapping[str, str], regions: Sequence[str]) -> list[Chart]:
    """Loss and validation Dice by epoch for each network: a line a fold or trial, or a line a region if it ran once.

    `ranked_trials` gives each trial's swept values, by its number.
    """
    rank = {trial: place for place, trial in enumerate(ranked_trials)}
    charts = []
    for network, rows in grouped(history, "network").items():
        trials = grouped(rows, "trial")
        runs = {}
        for trial in sorted(trials, key=lambda trial: rank.get(trial, len(rank))):
            folds = grouped(trials[trial], "fold")
            for fold, epochs in folds.items():
                parts = [f"trial {trial}"] * bool(trial) + [f"fold {fold}"] * (len(folds) > 1)
                values = f" ({ranked_trials[trial]})" if ranked_trials.get(trial) else ""
                runs[(", ".join(parts) or "training") + values] = epochs
        losses = {name: _points(epochs, "loss") for name, epochs in runs.items()}
        dices = {name: _points(epochs, "dice") for name, epochs in runs.items()}
        if len(runs) == 1:
            dices = {region: points for region in regions if (points := _points(rows, f"dice_{region}"))}
            if len(dices) != 1:
                mean = "mean of the regions" if "mean" in dices else "mean"
                dices = {mean: _points(rows, "dice"), **dices}
        for measure, series in (("training loss", losses), ("validation Dice", dices)):
            if drawn := {name: points for name, points in series.items() if points}:
                charts.append(_chart(f"{_NETWORKS.get(network, network or 'Network')}: {measure}", drawn))
    return charts


def _points(rows: list[Row], column: str) -> Points:
    """(epoch, value) in order. An epoch that was repeated after a restart keeps its later value."""
    pairs = ((number(row.get("epoch")), number(row.get(column))) for row in rows)
    points = sorted({epoch: value for epoch, value in pairs if epoch is not None and value is not None}.items())
    return points[:-1][:: math.ceil(len(points) / _MAX_POINTS) or 1] + points[-1:]


def _chart(title: str, series: dict[str, Points]) -> Chart:
    shown = dict(list(series.items())[:MAX_LINES])
    epochs = [x for points in shown.values() for x, _ in points]
    x_ticks = round_ticks(epochs, smallest_step=1 if all(epoch.is_integer() for epoch in epochs) else 1e-6)
    y_ticks = round_ticks([y for points in shown.values() for _, y in points], smallest_step=0.001)
    return Chart(
        title=title,
        lines={
            name: " ".join(f"{place(x, x_ticks, LEFT, RIGHT)},{place(y, y_ticks, BOTTOM, TOP)}" for x, y in points)
            for name, points in shown.items()
        },
        x_ticks=[(place(tick, x_ticks, LEFT, RIGHT), f"{tick:g}") for tick in x_ticks],
        y_ticks=[(place(tick, y_ticks, BOTTOM, TOP), f"{tick:g}") for tick in y_ticks],
        omitted=len(series) - len(shown),
    )


def place(value: float, ticks: list[float], start: int, end: int) -> float:
    """The position of a value on an axis whose first and last ticks are at `start` and `end`."""
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def round_ticks(values: list[float], smallest_step: float) -> list[float]:
    """At least two round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 6, smallest_step, abs(high) * 1e-5)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
