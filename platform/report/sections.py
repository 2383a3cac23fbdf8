"""The page's headline figures and tables, from saved rows."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from omtseg.config.task import WHOLE_TUMOUR
from omtseg.data.labels import volume_column
from omtseg.metrics.statistics import paired_difference, summarise
from omtseg.report.saved import Row, Saved, grouped, number, numbers

# A longer table makes the page slow to write and to open.
MAX_CASES = 1000
# Cells of these columns are names, even where they look like numbers.
_TEXT_COLUMNS = ("case", "trial", "model", "region", "labels")
# These go last, where they do not push the figures out of sight.
_SENTENCES = ("review_reason", "message")


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Table:
    """Each row is its case's name, whether it needs attention, and its cells as shown."""

    key: str
    title: str
    caption: str
    columns: list[str]
    numeric: list[bool]
    rows: list[tuple[str, bool, list[str]]]


def tiles(saved: Saved) -> list[Tile]:
    """The few figures that say how the job went."""
    tables, found = saved.tables, []
    for row in tables["summary"]:
        if row.get("metric") == "dice" and (mean := number(row.get("mean"))) is not None:
            found.append(Tile(f"{row.get('region')} Dice", f"{mean:.3f}", _interval(row, "95% interval ")))
    if scores := tables["scores"]:
        counts = {status: len(grouped(rows, "case")) for status, rows in grouped(scores, "status").items()}
        others = ", ".join(f"{count} {status}" for status, count in counts.items() if status != "ok")
        found.append(Tile("Cases scored", f"{counts.get('ok', 0)} of {sum(counts.values())}", others))
    if cases := tables["cases"]:
        failed = sum(row.get("status") == "failed" for row in cases)
        empty = sum(row.get("status") == "nothing detected" for row in cases)
        found.append(Tile("Cases segmented", f"{len(cases) - failed} of {len(cases)}", f"{empty} with no tumour found"))
        found.append(Tile("To review", str(sum(row.get("review") == "True" for row in cases))))
        if corrected := sum(row.get("status") == "corrected" for row in cases):
            found.append(Tile("Corrected by hand", str(corrected)))
        region = saved.task.magnified
        if volumes := numbers([row for row in cases if row.get("status") != "failed"], volume_column(region)):
            name = "whole tumour" if region == WHOLE_TUMOUR else region
            found.append(Tile(f"Median {name}", f"{median(volumes):.1f} mL"))
    for row in _validation_summary(saved):
        found.append(
            Tile(f"{row['region']} Dice, {row['split']}", f"{float(row['mean']):.3f}", _interval(row, "95% interval "))
        )
    if trials := ranked_trials(saved):
        if (best := number(trials[0].get("dice"))) is not None:
            found.append(Tile("Best Dice", f"{best:.3f}", f"trial {trials[0].get('trial')}"))
        states = ", ".join(f"{len(rows)} {status}" for status, rows in grouped(trials, "status").items())
        found.append(Tile("Trials", str(len(trials)), states))
    return found


def summary_tables(saved: Saved) -> list[Table]:
    """The short tables, which come before the pictures."""
    tables = saved.tables
    rules = ", ".join(rule for rule in grouped(tables["scores"], "rule") if rule)
    candidates = (
        _table(
            "summary",
            "Summary",
            "The interval is the 95% bootstrap interval of the mean. Distances are in mm. A missing prediction "
            "counts as empty, a failed case has the worst scores, and the model's training cases are left out. "
            f"Lesion-wise scores follow the BraTS 2023 rule ({rules}).",
            _by_metric(tables["summary"]),
        ),
        _table(
            "comparison",
            "Comparison",
            "The difference is these predictions minus the others, case by case, with its 95% bootstrap interval. "
            "Better and worse count cases. An interval that holds zero shows no lead.",
            tables["comparison"],
        ),
        _table(
            "splits",
            "Dice by split",
            "Low and high bound the 95% bootstrap interval of the mean. Validation cases chose the checkpoints, so "
            "their scores run high. Test cases chose nothing.",
            _validation_summary(saved),
        ),
        _table("trials", "Trials", "The best trial is first.", ranked_trials(saved), exact_after="epochs"),
    )
    return [table for table in candidates if table.rows]


def case_tables(saved: Saved, ranked: Iterable[str]) -> list[Table]:
    """The tables with rows for each case, in the order of `ranked_cases`, and only for the first MAX_CASES."""
    place = {case: index for index, case in enumerate(ranked)}
    titles = {
        "scores": ("Scores", "The lowest mean Dice is first. Distances are in mm."),
        "differences": ("Differences", "Each difference is these predictions minus the others."),
        "cases": ("Cases", "The most doubtful case is first. Volumes are in mL."),
        "validation": ("Held-out cases", "The lowest mean Dice is first."),
    }
    tables = []
    for key, (title, caption) in titles.items():
        by_case = grouped(saved.tables[key], "case")
        shown = sorted(by_case, key=lambda case: place.get(case, len(place)))[:MAX_CASES]
        rest = f" This page holds the first {len(shown):,} of {len(by_case):,} cases. All are in {key}.csv."
        if rows := list(itertools.chain.from_iterable(map(by_case.__getitem__, shown))):
            tables.append(_table(key, title, caption + (rest if len(shown) < len(by_case) else ""), rows))
    return tables


def ranked_trials(saved: Saved) -> list[Row]:
    """Best first, and last those with no score."""
    return sorted(saved.tables["trials"], key=lambda row: -max(numbers([row], "dice"), default=-1))


def ranked_cases(saved: Saved) -> dict[str, str]:
    """Each case and a line about it: by rising mean Dice where there are references, and else by falling doubt."""
    ranked: dict[str, tuple[tuple[float, ...], str]] = {}
    regions = saved.task.region_names
    if scores := saved.tables["scores"]:
        for case, rows in grouped(scores, "case").items():
            dices = {row.get("region", ""): number(row.get("dice")) for row in rows}
            ranked[case] = _by_dice(dices, rows[0].get("status", "").replace("ok", ""))
    elif validation := saved.tables["validation"]:
        for case, rows in grouped(validation, "case").items():
            dices = {region: fmean(found) for region in regions if (found := numbers(rows, f"dice_{region}"))}
            ranked[case] = _by_dice(dict(dices), rows[0].get("split", ""))
    else:
        for row in saved.tables["cases"]:
            volumes = [f"{region} {ml:.1f} mL" for region in regions for ml in numbers([row], volume_column(region))]
            review = row.get("review") == "True"
            reason = [f"review: {row.get('review_reason')}"] if review and row.get("review_reason") else []
            order = (-(row.get("status") == "failed"), -review, -(number(row.get("doubt")) or 0))
            ranked[row.get("case", "")] = order, " · ".join(volumes + reason)
    return {case: line for case, (_, line) in sorted(ranked.items(), key=lambda item: (item[1][0], item[0]))}


def _by_dice(dices: dict[str, float | None], remark: str) -> tuple[tuple[float, ...], str]:
    known = {region: dice for region, dice in dices.items() if dice is not None}
    parts = [f"{region} {dice:.3f}" for region, dice in known.items()] + [remark] * bool(remark)
    return (fmean(known.values() or [0]),), "Dice " * bool(known) + " · ".join(parts)


def _by_metric(summary: list[Row]) -> list[Row]:
    """A row for each score, with the regions side by side."""
    rows: dict[str, Row] = {}
    for row in summary:
        if row.get("mean"):
            metric, region = row.get("metric", ""), row.get("region", "")
            figures = {"mean": row["mean"], "interval": _interval(row), "median": row.get("median", "")}
            rows.setdefault(metric, {"score": metric}).update(
                {f"{region} {key}": cell for key, cell in figures.items()}
            )
    return list(rows.values())


def _validation_summary(saved: Saved) -> list[Row]:
    summary = []
    for split, rows in grouped(saved.tables["validation"], "split").items():
        for region in saved.task.region_names:
            column = f"dice_{region}"
            if not (dices := numbers(rows, column)):
                continue
            row = {"split": split, "region": region, "cases": len(dices), **vars(summarise(dices))}
            if paired := [case for case in rows if numbers([case], column) and numbers([case], f"before_{column}")]:
                before = numbers(paired, f"before_{column}")
                gain = paired_difference(numbers(paired, column), before)
                row |= {"before_fine_tuning": fmean(before), "gain": gain.mean}
                row |= {"gain_low": gain.low, "gain_high": gain.high}
            summary.append({key: "" if value is None else str(value) for key, value in row.items()})
    return summary


def _interval(row: Row, prefix: str = "") -> str:
    low, high = number(row.get("low")), number(row.get("high"))
    return "" if low is None or high is None else f"{prefix}{low:.3f} to {high:.3f}"


def _table(key: str, title: str, caption: str, rows: list[Row], exact_after: str | None = None) -> Table:
    """Drop blank columns and round numbers. Columns after `exact_after` are settings, which keep their magnitude."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    settings = columns[columns.index(exact_after) + 1 :] if exact_after in columns else []
    columns = [column for column in columns if any(row.get(column) for row in rows)]
    columns.sort(key=lambda column: column in _SENTENCES)
    numeric, shown = [], []
    for column in columns:
        cells = [row.get(column) or "" for row in rows]
        values = [number(cell) for cell in cells if cell]
        numeric.append(column not in _TEXT_COLUMNS and None not in values)
        if numeric[-1] and not all(cell.lstrip("-").isdigit() for cell in cells if cell):
            style = ".4g" if column in settings else _style(max(abs(value or 0) for value in values))
            cells = [format(float(cell), style) if cell else "" for cell in cells]
        shown.append(cells)
    lines = [
        (row.get("case", ""), row.get("status") in ("failed", "missing") or row.get("review") == "True", list(cells))
        for row, cells in zip(rows, zip(*shown, strict=True), strict=False)
    ]
    return Table(key=key, title=title, caption=caption, columns=columns, numeric=numeric, rows=lines)


def _style(largest: float) -> str:
    return ".2g" if 0 < largest < 0.01 else ".3f"
