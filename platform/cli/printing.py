"""Tables and closing lines on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from omtseg.jobs.evaluate import Evaluation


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


def exit_on(failures: Sequence[Mapping[str, str]]) -> None:
    """Name each failure, and end with status 1 if there is one."""
    for failure in failures:
        case, message = failure["case"], failure["message"]
        typer.echo(message if message.startswith(case) else f"{case}: {message}", err=True)
    if failures:
        typer.echo(f"{len(failures)} problem(s).", err=True)
        raise typer.Exit(1)
