"""The rows of table.csv and comparison.csv, worded and rounded as a paper prints them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omtseg.metrics.cases import WORST
from omtseg.metrics.statistics import MIN_PATIENTS
from omtseg.report.saved import Row, number
from omtseg.storage.markup import latex_table, markdown_table, markdown_text

TITLES = {
    "dice": "Dice",
    "lesion_dice": "Lesion-wise Dice",
    "hd95": "HD95 (mm)",
    "lesion_hd95": "Lesion-wise HD95 (mm)",
}
_NOTHING = "–"
_ROWS_ON_A_PAGE = 36


@dataclass(frozen=True)
class PaperTable:
    """The first `text_columns` of each row name it, and the others are figures."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int


def summary_tables(summary: Sequence[Row], by: str) -> list[PaperTable]:
    """One table of means and one of medians, from the rows of table.csv. `by` names the groups' column."""
    if not summary:
        return []
    labels = _varying(summary, {"split": "Split", "group": by, "model": "Model"}) | {"region": "Region"}
    lines: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in summary:
        lines.setdefault(tuple(row[column] for column in labels), {})[row["metric"]] = row
    dices = [line["dice"] for line in lines.values()]
    about = f"on the {' and '.join(dict.fromkeys(row['split'] for row in dices))} cases"

    def table(caption: str, header: list[str], cells: Callable[[dict[str, Row]], list[str]]) -> PaperTable:
        rows = [[*(name or "all" for name in key), _cases(line["dice"]), *cells(line)] for key, line in lines.items()]
        return PaperTable(caption + _remarks(dices), [*labels.values(), "n", *header], rows, len(labels))

    def means(line: dict[str, Row]) -> list[str]:
        dice, *others = (" ± ".join(filter(None, _figures(line[metric], "mean", "sd"))) for metric in TITLES)
        return [dice, _interval(line["dice"]), *others]

    def medians(line: dict[str, Row]) -> list[str]:
        figures = (_figures(line[metric], "median", "q1", "q3") for metric in TITLES)
        return [f"{median} ({q1}–{q3})" if median else "" for median, q1, q3 in figures]

    dice, *others = TITLES.values()
    return [
        table(
            f"Mean ± SD {about}. CI: bootstrap interval of the mean Dice{_few(dices)}.",
            [dice, "95% CI", *others],
            means,
        ),
        table(f"Median (first to third quartile) {about}.", [dice, *others], medians),
    ]


def comparison_tables(comparison: Sequence[Row], model: str, by: str) -> list[PaperTable]:
    """The table of `model` minus each other one, if there is another."""
    if not comparison:
        return []
    labels = _varying(comparison, {"group": by}) | {"against": "Against"}
    rows = [
        [
            *(row[column] or "all" for column in labels),
            *(TITLES[row["metric"]], row["region"], _cases(row)),
            *(*_figures(row, "difference"), _interval(row), _p(row["p"]), _p(row["p_holm"])),
        ]
        for row in comparison
    ]
    caption = (
        f"Mean paired difference on the {comparison[0]['split']} cases: {model} minus each other model. CI: bootstrap "
        f"interval, uncorrected; p: Wilcoxon signed-rank test, before and after Holm's correction{_few(comparison)}."
    )
    header = [*labels.values(), "Score", "Region", "n", "Difference", "95% CI", "p", "p (Holm)"]
    return [PaperTable(caption + _remarks(comparison), header, rows, len(labels) + 2)]


def as_markdown(tables: Sequence[PaperTable]) -> str:
    return "\n".join(f"{markdown_text(t.caption)}\n\n{markdown_table(t.header, _filled(t))}\n" for t in tables)


def as_latex(tables: Sequence[PaperTable]) -> str:
    floats = (
        latex_table(table.caption + " Continued." * bool(at), table.header, rows, text_columns=table.text_columns)
        for table in tables
        for at, rows in enumerate(itertools.batched(_filled(table), _ROWS_ON_A_PAGE))
    )
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\n\n".join(floats) + "\n"


def signed(value: float, decimals: int) -> str:
    """With a true minus sign, and none on a zero."""
    return f"{value:z.{decimals}f}".replace("-", "−")


def _filled(table: PaperTable) -> list[list[str]]:
    return [[cell or _NOTHING for cell in row] for row in table.rows]


def _varying(rows: Sequence[Row], headings: dict[str, str]) -> dict[str, str]:
    return {column: heading for column, heading in headings.items() if len({row[column] for row in rows}) > 1}


def _figures(row: Row, *columns: str) -> list[str]:
    decimals = 1 if WORST[row["metric"]] else 3
    return ["" if (value := number(row[column])) is None else signed(value, decimals) for column in columns]


def _interval(row: Row) -> str:
    return " to ".join(filter(None, _figures(row, "low", "high")))


def _p(cell: str) -> str:
    if (p := number(cell)) is None:
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _cases(row: Row) -> str:
    left_out = int(row["not_assessed"])
    return f"{row['cases']} of {int(row['cases']) + left_out}" if left_out else row["cases"]


def _few(rows: Sequence[Row]) -> str:
    return "" if all(row["low"] for row in rows) else f", not given for fewer than {MIN_PATIENTS} patients"


def _remarks(rows: Sequence[Row]) -> str:
    """What a reader must know of the cases that were not scored in the usual way."""
    remarks = {
        "not_assessed": ' Where n is "a of b", the other cases are left out: they lacked a sequence for that region.',
        "missing": " A missing prediction counts as empty.",
        "failed": " A case that could not be scored counts with the worst scores.",
    }
    return "".join(text for column, text in remarks.items() if any(number(row.get(column)) for row in rows))
