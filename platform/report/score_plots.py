"""How the cases' scores are distributed and how their volumes agree, as SVG files that a paper can use."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape

import numpy as np
from numpy.typing import NDArray

from omtseg.metrics.cases import WORST
from omtseg.metrics.statistics import MIN_PATIENTS
from omtseg.metrics.summaries import Subset, patients_of, region_names
from omtseg.report.charts import place, round_ticks
from omtseg.report.paper_tables import TITLES, signed
from omtseg.storage.markup import one_line

MAX_DOTS = 3000  # in one plot
_WIDTH, _RIGHT, _ROW, _CHARACTER = 480, 464, 26, 6.8
_MAX_LABEL = 30
_INK, _RULE = "#222", "#ddd"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DISTANCE_TICKS_MM = (0, 1, 3, 10, 30, 100, 374)
_LIMIT_SDS = 1.96


@dataclass
class _Canvas:
    parts: list[str] = field(default_factory=list)

    def text(self, x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> None:
        self.parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(one_line(words))}</text>')

    def line(self, x1: float, y1: float, x2: float, y2: float, colour: str = _RULE, more: str = "") -> None:
        self.parts.append(f'<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}"{more}/>')

    def dots(self, points: Sequence[tuple[float, float]], colour: str) -> None:
        circles = "".join(f'<circle cx="{x}" cy="{y:.1f}" r="2.6"/>' for x, y in points)
        self.parts.append(f'<g fill="{colour}" fill-opacity=".55">{circles}</g>')

    def svg(self, height: float) -> bytes:
        size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}"'
        start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
        return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *self.parts, "</svg>\n"]).encode()


def distribution_name(metric: str) -> str:
    return f"plots/{metric}.svg"


def agreement_names(regions: Sequence[str]) -> dict[str, str]:
    """The file of each region's plot. They are numbered unless every name is safe in a path."""
    plain = all(re.fullmatch(r"[A-Za-z0-9_-]+", region) for region in regions)
    return {region: f"plots/volume-{region if plain else at}.svg" for at, region in enumerate(regions, 1)}


def score_plots(subsets: Sequence[Subset]) -> dict[str, bytes]:
    """Each plot by its file's name."""
    wholes = [subset for subset in subsets if not subset.group]
    names = agreement_names(list(dict.fromkeys(region for whole in wholes for region in region_names(whole.cases))))
    colours = {(s.model, s.split): _COLOURS[at % len(_COLOURS)] for at, s in enumerate(wholes)}
    plots = {distribution_name(metric): _distribution(subsets, list(names), metric, colours) for metric in TITLES}
    return plots | {name: _agreement(wholes, region, colours) for region, name in names.items()}


def _distribution(
    subsets: Sequence[Subset], regions: Sequence[str], metric: str, colours: dict[tuple[str, str], str]
) -> bytes:
    """A row for each region and subset: the cases as dots, a box from quartile to quartile, and the median."""
    labels, canvas = _labels(subsets), _Canvas()
    heading = 20 if len(subsets) > 1 else 0  # a lone row is named after its region
    longest = _counted(
        max(labels if heading else map(_short, regions), key=len), max(len(subset.cases) for subset in subsets)
    )
    left = round(24 + _CHARACTER * len(longest))
    ticks: Sequence[float] = _DISTANCE_TICKS_MM if WORST[metric] else (0, 0.2, 0.4, 0.6, 0.8, 1)
    scale: Callable[[float], float] = math.log1p if WORST[metric] else float

    def x_of(value: float) -> float:
        return place(scale(min(value, ticks[-1])), [0, scale(ticks[-1])], left, _RIGHT)

    bottom = 8 + len(regions) * (len(subsets) * _ROW + heading)
    for tick in ticks:
        canvas.line(x_of(tick), 8, x_of(tick), bottom)
        canvas.text(x_of(tick), bottom + 16, f"{tick:g}")
    canvas.text((left + _RIGHT) / 2, bottom + 36, TITLES[metric] + (", logarithmic" if WORST[metric] else ""))
    top, random = 8, np.random.default_rng(0)
    for region in regions:
        if heading:
            canvas.text(8, top + 15, _short(region), "start", ' font-weight="bold"')
            top += heading
        for subset, label in zip(subsets, labels, strict=True):
            values = np.sort([case.score(region, metric) for case in subset.cases if case.counts_in(region)])
            middle, top = top + _ROW / 2, top + _ROW
            canvas.text(left - 8, middle + 4, _counted(label or _short(region), values.size), "end")
            if values.size:
                shown = values[_evenly(values.size, MAX_DOTS // (len(regions) * len(subsets)))]
                dots = [(x_of(value), middle + random.uniform(-7, 7)) for value in shown]
                canvas.dots(dots, colours[subset.model, subset.split])
                q1, median, q3 = map(x_of, np.percentile(values, (25, 50, 75)))
                canvas.parts.append(f'<path d="M{q1} {middle - 9}H{q3}v18H{q1}z" fill="none" stroke="{_INK}"/>')
                canvas.line(median, middle - 9, median, middle + 9, _INK, ' stroke-width="2.5"')
    return canvas.svg(bottom + 46)


def _agreement(subsets: Sequence[Subset], region: str, colours: dict[tuple[str, str], str]) -> bytes:
    """Bland and Altman's plot: each case's difference over the mean of its two volumes, with the mean ± 1.96 SD."""
    series = []
    for subset, label in zip(subsets, _labels(subsets), strict=True):
        cases = [case for case in subset.cases if case.counts_in(region) and case.regions[region]]
        if cases:
            predicted, true = (np.array([c.score(region, v) for c in cases]) for v in ("predicted_ml", "true_ml"))
            differences = predicted - true
            levels = [float(differences.mean())]
            if len(set(patients_of(cases))) >= MIN_PATIENTS:
                levels += [levels[0] + sign * _LIMIT_SDS * float(differences.std(ddof=1)) for sign in (-1, 1)]
            series.append((label, colours[subset.model, subset.split], (predicted + true) / 2, differences, levels))
    x_ticks = round_ticks([0, *(means.max() for _, _, means, _, _ in series)], smallest_step=0.01)
    extremes = (
        value for *_, differences, levels in series for value in (differences.min(), differences.max(), *levels)
    )
    y_ticks = round_ticks([0, *extremes], smallest_step=0.01)
    left, top, bottom, canvas = 66, 38, 278, _Canvas()
    canvas.text(8, 19, f"{_short(region)} volume", "start", ' font-weight="bold"')
    for tick in y_ticks:
        y = place(tick, y_ticks, bottom, top)
        canvas.line(left, y, _RIGHT, y, _RULE if tick else "#999")
        canvas.text(left - 6, y + 4, f"{tick:g}".replace("-", "−"), "end")
    for tick in x_ticks:
        canvas.text(place(tick, x_ticks, left, _RIGHT), bottom + 17, f"{tick:g}")
    canvas.text((left + _RIGHT) / 2, bottom + 36, "Mean of predicted and reference (mL)")
    canvas.text(-(top + bottom) / 2, 19, "Predicted − reference (mL)", more=' transform="rotate(-90)"')
    legend_y = bottom + 44
    for label, colour, means, differences, levels in series:
        shown = np.argsort(differences)[_evenly(means.size, MAX_DOTS // len(series))]
        points = [
            (place(means[at], x_ticks, left, _RIGHT), place(differences[at], y_ticks, bottom, top)) for at in shown
        ]
        canvas.dots(points, colour)
        for at, level in enumerate(levels):
            y = place(level, y_ticks, bottom, top)
            canvas.line(left, y, _RIGHT, y, colour, ' stroke-dasharray="5 4"' if at else ' stroke-width="1.5"')
        bias, *limits = (signed(level, 1 if y_ticks[-1] - y_ticks[0] > 5 else 2) for level in levels)
        words = f"{_counted(label, means.size)}: bias {bias}" + (f", limits {' to '.join(limits)}" if limits else "")
        legend_y += 18
        canvas.line(8, legend_y - 4, 24, legend_y - 4, colour, ' stroke-width="4"')
        canvas.text(30, legend_y, words, "start")
    return canvas.svg(legend_y + 12)


def _labels(subsets: Sequence[Subset]) -> list[str]:
    """What tells each subset from the others."""
    names = [(subset.split, subset.group or "all", subset.model) for subset in subsets]
    varying = [at for at in range(3) if len({name[at] for name in names}) > 1]
    return [", ".join(_short(name[at], _MAX_LABEL // len(varying)) for at in varying) for name in names]


def _counted(label: str, cases: int) -> str:
    return f"{label} ({cases})" if label else f"n = {cases}"


def _short(words: str, most: int = _MAX_LABEL) -> str:
    """Names often differ only at one end, so both ends stay."""
    return words if len(words) <= most else f"{words[: (most - 1) // 2]}…{words[-(most // 2) :]}"


def _evenly(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` indices, with the first and the last, so that a thinned plot keeps its extremes."""
    return np.linspace(0, count - 1, min(count, max(most, 2))).round().astype(np.intp)
