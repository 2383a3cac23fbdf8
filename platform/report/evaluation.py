"""The part of a page that sums up scores: tables, plots, and what a paper needs."""

import base64
from collections import Counter

from omtseg.metrics.cases import NOT_ASSESSED, OK
from omtseg.metrics.statistics import MIN_PATIENTS
from omtseg.report.blocks import Section, Tile, interval, render, table
from omtseg.report.paper_tables import TITLES
from omtseg.report.prose import counted
from omtseg.report.saved import Row, Saved, grouped, number
from omtseg.report.score_plots import agreement_names, distribution_name

_FEW = f"It is blank below {MIN_PATIENTS} patients"
_MEANINGS = {
    "score": "Dice is the overlap with the reference, from 0 to 1. HD95 is a distance between the surfaces, in mm. "
    "Lesion-wise scores are means over lesions, in which a missed or false one counts as much as a found one",
    "model": "The folder of the predictions",
    "mean": "The mean over the cases",
    "sd": "The standard deviation of the cases' scores",
    "low": f"The lower end of the 95% bootstrap interval. {_FEW}",
    "high": f"The upper end of the 95% bootstrap interval. {_FEW}",
    "median": "Half of the cases score less",
    "q1": "A quarter of the cases score less",
    "q3": "A quarter of the cases score more",
    "not_assessed": "Cases that are left out of this row, because they lack a sequence that the region needs",
    "worst_case_mean": "The mean if the cases that were not assessed had the worst score",
    "against_mean": "The other predictions' mean over the same cases",
    "difference": "These predictions' score minus the others', averaged over the cases",
    "better": "The cases in which these predictions are better",
    "worse": "The cases in which these predictions are worse",
    "p": f"Wilcoxon's signed-rank test, two-sided. {_FEW}",
    "p_holm": "The p-value after Holm's correction for the number of tests. This is the one to report",
}
_SUMMARY = ("cases", "mean", "sd", "low", "high", "median", "q1", "q3", "not_assessed", "worst_case_mean")
_COMPARISON = ("cases", "difference", "low", "high", "p_holm", "p", "mean", "against_mean", "better", "worse")


def tiles(saved: Saved) -> list[Tile]:
    found = []
    for row in saved.rows("summary.csv"):
        if row.get("metric") == "dice" and (mean := number(row.get("mean"))) is not None:
            details = [counted(int(row["cases"]), f"{row['split']} case")] if "cases" in row else []
            details += [f"{row['not_assessed']} not assessed"] if number(row.get("not_assessed")) else []
            detail = ", ".join(filter(None, [*details, interval(row, "95% interval ")]))
            found.append(Tile(f"{row.get('region')} Dice", f"{mean:.3f}", detail))
    if scores := saved.rows("scores.csv"):
        firsts = (rows[0].get("status", "") for rows in grouped(scores, "case").values())
        counts = Counter(OK if status == NOT_ASSESSED else status for status in firsts)
        others = ", ".join(f"{count} {status}" for status, count in counts.items() if status != OK)
        found.append(Tile("Cases scored", f"{counts[OK]} of {counts.total()}", others))
    return found


def sections(saved: Saved) -> list[Section]:
    found = []
    summary = saved.rows("table.csv") or [row for row in saved.rows("summary.csv") if row.get("mean")]
    if summary:
        rules = dict.fromkeys(rule for names in grouped(summary, "rule") for rule in names.split())
        caption = (
            "Distances are in mm. A missing prediction counts as empty, a failed case has the worst scores, and cases "
            "that a model was trained on are left out. Lesion-wise scores follow the BraTS 2023 rule "
            f"({', '.join(rules)}). Fewer than {MIN_PATIENTS} patients get no interval."
        )
        found.append(table("summary", "Summary", caption, _side_by_side(summary, _SUMMARY), meanings=_MEANINGS))
    if comparison := saved.rows("comparison.csv"):
        caption = (
            "The difference is these predictions minus the others, case by case, so it is better above zero for Dice "
            "and below zero for a distance. An interval that holds zero shows no lead. Among so many rows, some "
            "intervals miss zero by chance, and only p_holm allows for that."
        )
        rows = _side_by_side(comparison, (*_COMPARISON, "not_assessed"))
        found.append(table("comparison", "Comparison", caption, rows, meanings=_MEANINGS))
    found += _plots(
        saved,
        "distributions",
        "Distribution of scores",
        "Each dot is a case, and their number is in brackets. A box spans the quartiles, and its bar is the median.",
        {f"The distribution of {title}": distribution_name(metric) for metric, title in TITLES.items()},
    )
    found += _plots(
        saved,
        "agreement",
        "Agreement of volumes",
        "Each dot is a case. The solid line is the bias: the mean of predicted minus reference volume. The dashed "
        f"limits of agreement are 1.96 SD from it, given {MIN_PATIENTS} patients or more. Failed cases are absent.",
        {f"The volumes of {region}": name for region, name in agreement_names([*grouped(summary, "region")]).items()},
    )
    paragraphs = list(filter(None, saved.text("methods.txt").splitlines()))
    sources = {name: source for name in ("table.md", "table.tex") if (source := saved.text(name))}
    if paragraphs or sources:
        caption = "These were written from what really ran. Add where the scans came from, and who labelled them."
        found.append(
            Section("paper", "For a paper", caption, render("paper.html", methods=paragraphs, sources=sources))
        )
    return found


def _side_by_side(rows: list[Row], figures: tuple[str, ...]) -> list[Row]:
    """By score and region, so that the rows to compare are neighbours. Columns that tell no rows apart are left out."""
    labels = [column for column in ("split", "group", "model", "against") if len(grouped(rows, column)) > 1]
    shown = [column for column in figures if column != "not_assessed" or any(number(row.get(column)) for row in rows)]
    by_metric = grouped(rows, "metric")
    return [
        {"score": TITLES.get(metric, metric.capitalize()), "region": region}
        | {column: row.get(column) or "all" for column in labels}
        | {column: row.get(column, "") for column in shown}
        for metric in dict.fromkeys([*TITLES, *by_metric])
        for region, of_region in grouped(by_metric.get(metric, []), "region").items()
        for row in of_region
    ]


def _plots(saved: Saved, key: str, title: str, caption: str, names: dict[str, str]) -> list[Section]:
    """A section of those of the files that are there. `names` has each by its description."""
    plots = {
        about: (name, base64.b64encode(svg.encode()).decode())
        for about, name in names.items()
        if (svg := saved.text(name))
    }
    return [Section(key, title, caption, render("plots.html", plots=plots))] if plots else []
