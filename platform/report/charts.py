"""Axes and lines, laid out for the page's inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Points = list[tuple[float, float]]

# The plotting area inside the SVG's 520 × 270 view box.
LEFT, RIGHT, TOP, BOTTOM = 52, 506, 12, 228
MAX_LINES = 10
MAX_TICKS = 12
AXIS_CHARACTERS = 56  # what fits under a plot on a phone


@dataclass(frozen=True)
class Chart:
    """Positions are in view-box units. `lines` and `marks` are by name, and ticks are (position, label)."""

    title: str
    x_name: str
    lines: dict[str, Points]
    marks: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    omitted: int
    remark: str = ""


def line_chart(
    title: str,
    x_name: str,
    series: Mapping[str, Points],
    *,
    marks: Mapping[str, Points] | None = None,
    x_labels: Sequence[tuple[float, str]] = (),
    from_zero: bool = False,
) -> Chart:
    """The first MAX_LINES of `series`. `marks` are points of a line that stand out, and `x_labels` replace ticks."""
    shown = dict(list(series.items())[:MAX_LINES])
    xs = [x for points in shown.values() for x, _ in points]
    if x_labels:
        margin = 0.1 * (max(xs) - min(xs)) or 1.0  # room for the outer labels
        x_range = [min(xs) - margin, max(xs) + margin]
    else:
        x_range = round_ticks(xs, smallest_step=1 if all(x.is_integer() for x in xs) else 1e-6)
        x_labels = [(tick, f"{tick:g}") for tick in x_range]
    ys = [y for points in shown.values() for _, y in points]
    y_range = round_ticks([0.0, *ys] if from_zero else ys, smallest_step=0.001)

    def placed(points: Points) -> Points:
        return [(place(x, x_range, LEFT, RIGHT), place(y, y_range, BOTTOM, TOP)) for x, y in points]

    return Chart(
        title=title,
        x_name=x_name,
        lines={name: placed(points) for name, points in shown.items()},
        marks={name: placed((marks or {}).get(name, [])) for name in shown},
        x_ticks=[(place(x, x_range, LEFT, RIGHT), label) for x, label in x_labels],
        y_ticks=[(place(tick, y_range, BOTTOM, TOP), f"{tick:g}") for tick in y_range],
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
