"""Each patient's volumes from one time point to the next."""

import math
from collections.abc import Iterator
from dataclasses import replace

from omtseg.data.labels import volume_column
from omtseg.report.blocks import Section, render
from omtseg.report.charts import AXIS_CHARACTERS, Chart, line_chart
from omtseg.report.saved import Row, Saved, grouped, number, numbers

MAX_PATIENTS = 60
_MAX_LABEL_CHARACTERS = 18


def sections(saved: Saved) -> Iterator[Section]:
    """A plot for each patient with volumes at several time points, the largest change in the main region first."""
    task = saved.task
    visits = [row for row in saved.rows("cases.csv") if row.get("visit_number") and row.get("status") != "failed"]
    courses = [
        sorted(rows, key=lambda row: number(row["visit_number"]) or 0)
        for rows in grouped(visits, "patient").values()
        if len(rows) > 1
    ]

    def swing_ml(course: list[Row]) -> float:
        volumes_ml = numbers(course, volume_column(task.magnified)) or [0]
        return max(volumes_ml) - min(volumes_ml)

    courses.sort(key=swing_ml, reverse=True)
    if charts := [chart for course in courses[:MAX_PATIENTS] if (chart := _chart(course, task.region_names))]:
        caption = (
            f"Volumes in mL. The patient whose {task.magnified} changes most is first. A change may also come from the "
            "masks or the scans, so look at both time points' pictures."
        )
        if len(courses) > MAX_PATIENTS:
            caption += f" This page plots {MAX_PATIENTS} of {len(courses):,} patients. All are in cases.csv."
        html = render("lines.html", charts=charts, dotted=True, source="cases.csv")
        yield Section("change", "Change in volume", caption, html)


def _chart(course: list[Row], regions: tuple[str, ...]) -> Chart | None:
    """Against days where every time point has them, and otherwise at even steps."""
    names, xs = [row.get("time_point", "") for row in course], numbers(course, "days_since_first")
    x_name, x_labels = f"days since {_shortened(names[0])}", []
    if len(xs) < len(course):
        x_name, xs = "time point", [float(index) for index in range(len(course))]
        labels = list(map(_shortened, names))
        every = math.ceil(len(labels) * (max(map(len, labels)) + 2) / AXIS_CHARACTERS)
        x_labels = list(zip(xs, labels, strict=True))[::every]
    series, changes = {}, []
    for region in regions:
        points = [(x, ml) for x, row in zip(xs, course, strict=True) for ml in numbers([row], volume_column(region))]
        if points:
            series[region] = points
        if len(points) > 1:
            (_, first_ml), (_, last_ml) = points[0], points[-1]
            percent = f" ({last_ml / first_ml - 1:+.0%})" if first_ml else ""
            changes.append(f"{region} {first_ml:.1f} to {last_ml:.1f} mL{percent}")
    if not series:
        return None
    chart = line_chart(course[0]["patient"], x_name, series, x_labels=x_labels, from_zero=True)
    return replace(chart, remark=" · ".join(changes))


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_CHARACTERS else f"{name[: _MAX_LABEL_CHARACTERS - 1]}…"
