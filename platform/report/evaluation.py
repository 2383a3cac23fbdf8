"""The part of a page that sums up scores."""

from omtseg.report.blocks import Section, Tile, interval, table
from omtseg.report.saved import Row, Saved, grouped, number


def tiles(saved: Saved) -> list[Tile]:
    found = []
    for row in saved.rows("summary.csv"):
        if row.get("metric") == "dice" and (mean := number(row.get("mean"))) is not None:
            found.append(Tile(f"{row.get('region')} Dice", f"{mean:.3f}", interval(row, "95% interval ")))
    if scores := saved.rows("scores.csv"):
        counts = {status: len(grouped(rows, "case")) for status, rows in grouped(scores, "status").items()}
        others = ", ".join(f"{count} {status}" for status, count in counts.items() if status != "ok")
        found.append(Tile("Cases scored", f"{counts.get('ok', 0)} of {sum(counts.values())}", others))
    return found


def sections(saved: Saved) -> list[Section]:
    found = []
    if summary := _by_metric(saved.rows("summary.csv")):
        rules = ", ".join(rule for rule in grouped(saved.rows("scores.csv"), "rule") if rule)
        caption = (
            "The interval is the 95% bootstrap interval of the mean. Distances are in mm. A missing prediction "
            "counts as empty, a failed case has the worst scores, and the model's training cases are left out. "
            f"Lesion-wise scores follow the BraTS 2023 rule ({rules})."
        )
        found.append(table("summary", "Summary", caption, summary))
    if comparison := saved.rows("comparison.csv"):
        caption = (
            "The difference is these predictions minus the others, case by case, with its 95% bootstrap interval. "
            "Better and worse count cases. An interval that holds zero shows no lead."
        )
        found.append(table("comparison", "Comparison", caption, comparison))
    return found


def _by_metric(summary: list[Row]) -> list[Row]:
    """A row for each score, with the regions side by side."""
    rows: dict[str, Row] = {}
    for row in summary:
        if row.get("mean"):
            metric, region = row.get("metric", ""), row.get("region", "")
            figures = {"mean": row["mean"], "interval": interval(row), "median": row.get("median", "")}
            rows.setdefault(metric, {"score": metric}).update(
                {f"{region} {key}": cell for key, cell in figures.items()}
            )
    return list(rows.values())
