"""Tables and closing lines on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from omtseg.data.survey import CaseSummary
    from omtseg.jobs.evaluate import Evaluation
    from omtseg.models.saved import Scores

_MOST_LESIONS = 10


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
    """What `predict` wrote to a folder."""
    from omtseg.infer.case_table import mask_path

    kept = _cases(rows)
    if len(rows) == len(kept) == 1:
        print(f"The mask is {mask_path(out, kept[0]['case'])}. See report.html beside it.")
        return
    print(f"{len(kept)} mask(s) in {out}: {_counts(kept, 'from before')}. See cases.csv, lesions.csv and report.html.")


def one_mask(row: Mapping[str, Any], path: str) -> None:
    if _cases([row]):
        print(f"The mask is {path}.")


def measured(rows: Sequence[Mapping[str, Any]], out: str) -> None:
    kept = _cases(rows)
    print(f"{len(kept)} mask(s) measured: {_counts(kept)}. cases.csv, lesions.csv and report.html are in {out}.")


def _cases(rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """One case in full, or the flags and remarks of several. Returns the rows that did not fail."""
    kept = [row for row in rows if row["status"] != "failed"]
    if len(rows) == len(kept) == 1:
        _one_case(kept[0])
        return kept
    table((row for row in kept if row.get("review")), ("case", "review_reason"))
    for row in kept:
        if row.get("message"):
            print(f"{row['case']}: {row['message']}")
    return kept


def _counts(rows: Sequence[Mapping[str, Any]], reused: str | None = None) -> str:
    counts = [f"{sum(bool(row.get('reused')) for row in rows)} {reused}"] if reused else []
    if corrected := sum(row["status"] == "corrected" for row in rows):
        counts.append(f"{corrected} corrected")
    return ", ".join([*counts, f"{sum(bool(row.get('review')) for row in rows)} to review"])


def _one_case(row: Mapping[str, Any]) -> None:
    from omtseg.infer.case_table import NOT_REGIONS
    from omtseg.infer.lesion_table import LESION_ROWS

    volumes = [column for column in row if column.endswith("_ml") and column not in NOT_REGIONS]
    about = [column for column in ("sequences", "labels") if row.get(column)]
    table([row], ("case", "status", *volumes, "lesions", *about))
    lesions = row.get(LESION_ROWS) or []
    shown = ("longest_mm", "rano_long_mm", "rano_short_mm", "side", "position", "confidence")
    if lesions:
        print()
        filled = [column for column in shown if any(column in lesion for lesion in lesions)]
        table(lesions[:_MOST_LESIONS], ("lesion", *volumes, *filled))
        print(f"There are {len(lesions) - _MOST_LESIONS} smaller lesions too.\n" if lesions[_MOST_LESIONS:] else "")
    remarks = (
        row.get("review") and f"Review this mask: {row['review_reason']}.",
        row.get("not_assessed") and f"Not assessed, as these sequences cannot show it: {row['not_assessed']}.",
        row.get("removed_pieces") and f"Clean-up removed {row['removed_pieces']} piece(s), {row['removed_ml']} mL.",
        row.get("trained_on") is True and "The model was trained on this scan.",
        row.get("message"),
    )
    for remark in filter(None, remarks):
        print(remark)


def evaluation(result: "Evaluation") -> None:
    shown = ("dice", "hd95", "lesion_dice", "lesion_hd95")
    table(
        (row for row in result.summary if row["metric"] in shown),
        ("region", "metric", "mean", "sd", "median", "low", "high", "cases"),
    )
    if result.comparison:
        print()
        table(
            (row for row in result.comparison if row["metric"] in shown and not row["group"]),
            ("against", "region", "metric", "difference", "low", "high", "p_holm", "better", "worse", "cases"),
        )
    for note in result.notes:
        print(note)


def exit_on_failed(rows: Sequence[Mapping[str, Any]], *, allowed: bool) -> None:
    """Failures are never `allowed` if every case failed."""
    failures = [row for row in rows if row["status"] == "failed"]
    exit_on(failures, allowed=allowed and len(failures) < len(rows))


def exit_on(failures: Sequence[Mapping[str, Any]], *, allowed: bool = False) -> None:
    """Name each failure, and end with status 1 if there is one, unless failures are `allowed`."""
    for failure in failures:
        case, message = failure["case"], failure["message"]
        typer.echo(message if message.startswith(case) else f"{case}: {message}", err=True)
    if failures:
        typer.echo(f"{len(failures)} problem(s).", err=True)
        if not allowed:
            raise typer.Exit(1)
