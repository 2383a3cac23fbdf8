"""Tables and closing lines on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from omtseg.data.survey import CaseSummary
    from omtseg.jobs.evaluate import Evaluation
    from omtseg.models.saved import Scores


def table(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Table

    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(_cell(row.get(column)) for column in columns))
    if grid.rows:
        Console(markup=False, emoji=False, highlight=False, width=1000).print(grid)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, tuple):
        return "×".join(map(_cell, value))
    return "" if value is None else str(value)


def case_status(summary: "CaseSummary") -> str:
    if summary.problems:
        return "problem"
    return "review" if summary.review_reasons else "ok"


def held_out(scores: Mapping[str, "Scores"]) -> None:
    regions = dict.fromkeys(region for found in reversed(list(scores.values())) for region in found.dice)
    # The spaces keep these two apart from regions of the same names.
    rows = ({"Dice ": split, "cases ": found.cases, **found.dice} for split, found in scores.items())
    table(rows, ("Dice ", "cases ", *regions))


def masks(rows: Sequence[Mapping[str, Any]], out: str) -> None:
    table((row for row in rows if row.get("review")), ("case", "status", "review_reason"))
    kept = [row for row in rows if row["status"] != "failed"]
    for row in kept:
        if row.get("message"):
            print(f"{row['case']}: {row['message']}")
    reused, flagged = (sum(bool(row.get(key)) for row in kept) for key in ("reused", "review"))
    corrected = sum(row["status"] == "corrected" for row in kept)
    counts = [f"{reused} from before", *([f"{corrected} corrected"] if corrected else []), f"{flagged} to review"]
    print(f"{len(kept)} mask(s) in {out}: {', '.join(counts)}. See report.html.")


def one_mask(row: Mapping[str, Any], path: str) -> None:
    """There is no cases.csv, so this is where the user sees the volumes and the flag."""
    if row["status"] != "failed":
        volumes = [column for column in row if column.endswith("_ml") and column != "et_removed_ml"]
        table([row], ("case", "status", *volumes, "labels", "trained_on", "review", "review_reason"))
        print(f"The mask is {path}. {row.get('message') or ''}".strip())


def evaluation(result: "Evaluation") -> None:
    shown = ("dice", "hd95", "lesion_dice", "lesion_hd95")
    table(
        (row for row in result.summary if row["metric"] in shown),
        ("region", "metric", "mean", "median", "low", "high", "scored"),
    )
    if result.comparison:
        table((row for row in result.comparison if row["metric"] in shown), list(result.comparison[0]))
    for note in result.notes:
        print(note)


def exit_on(failures: Sequence[Mapping[str, Any]], *, allowed: bool = False) -> None:
    """Name each failure, and end with status 1 if there is one, unless failures are `allowed`."""
    for failure in failures:
        case, message = failure["case"], failure["message"]
        typer.echo(message if message.startswith(case) else f"{case}: {message}", err=True)
    if failures:
        typer.echo(f"{len(failures)} problem(s).", err=True)
        if not allowed:
            raise typer.Exit(1)
