"""The tables that have rows for each case, and the order in which cases deserve a look."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median

from omtseg.config.task import WHOLE_TUMOUR, Task
from omtseg.data.labels import volume_column
from omtseg.report.blocks import Section, Tile, table
from omtseg.report.columns import region_in_words
from omtseg.report.saved import Row, Saved, grouped, is_flagged, number, numbers

# A longer table makes the page slow to write and to open.
MAX_CASES, MAX_ROWS = 1000, 3000
_REASON = "why to look"
# Of validation.csv's dozens of columns, the page leaves these to the file.
_MINOR_SCORES = ("sensitivity_", "specificity_", "precision_", "lesion_hd95_", "lesions_", "predicted_ml_", "true_ml_")


@dataclass(frozen=True, slots=True)
class Headline:
    """What stands over a case's pictures."""

    figures: str
    reason: str = ""


def has_truth(saved: Saved) -> bool:
    return bool(saved.rows("scores.csv") or saved.rows("validation.csv"))


def tiles(saved: Saved) -> Iterator[Tile]:
    if not (cases := saved.rows("cases.csv")):
        return
    done = [row for row in cases if row.get("status") != "failed"]
    empty = sum(row.get("status") == "nothing detected" for row in cases)
    verb = "measured" if saved.status.get("command") == "measure" else "segmented"
    yield Tile(f"Cases {verb}", f"{len(done)} of {len(cases)}", f"{empty} with no tumour found")
    yield Tile("To review", str(sum(map(is_flagged, cases))))
    if corrected := sum(row.get("status") == "corrected" for row in cases):
        yield Tile("Corrected by hand", str(corrected))
    region = saved.task.magnified
    if volumes := numbers(done, volume_column(region)):
        yield Tile(f"Median {'whole tumour' if region == WHOLE_TUMOUR else region}", f"{median(volumes):.1f} mL")


def ranked_cases(saved: Saved) -> dict[str, Headline]:
    """By rising mean Dice where there are references. Otherwise the failed, the flagged, and then by falling doubt."""
    ranked: dict[str, tuple[tuple[float, ...], Headline]] = {}
    regions = saved.task.region_names
    if scores := saved.rows("scores.csv"):
        for case, rows in grouped(scores, "case").items():
            dices = {row.get("region", ""): dice for row in rows if (dice := number(row.get("dice"))) is not None}
            ranked[case] = _by_dice(dices, rows[0].get("status", "").replace("ok", ""))
    elif validation := saved.rows("validation.csv"):
        for case, rows in grouped(validation, "case").items():
            dices = {region: fmean(found) for region in regions if (found := numbers(rows, f"dice_{region}"))}
            ranked[case] = _by_dice(dices, rows[0].get("split", ""))
    else:
        columns = {region: volume_column(region) for region in regions}
        for row in saved.rows("cases.csv"):
            volumes = [f"{region} {ml:.1f} mL" for region, column in columns.items() for ml in numbers([row], column)]
            review = is_flagged(row)
            order = (-(row.get("status") == "failed"), -review, -(number(row.get("doubt")) or 0))
            headline = Headline(" · ".join([*volumes, *_remarks(row)]), row.get("review_reason", "") * review)
            ranked[row.get("case", "")] = order, headline
    return {case: line for case, (_, line) in sorted(ranked.items(), key=lambda item: (item[1][0], item[0]))}


def sections(saved: Saved, ranked: Mapping[str, Headline], anchors: Mapping[str, str]) -> Iterator[Section]:
    """Each table has its cases in the order of `ranked`, as far as they fit. `anchors` lead to their pictures."""
    place = {case: index for index, case in enumerate(ranked)}
    by_doubt = ", and then those with the most doubt" * any(row.get("doubt") for row in saved.rows("cases.csv"))
    titles = {
        "scores": ("Scores", "The lowest mean Dice is first."),
        "differences": ("Differences", "Each difference is these predictions minus the others."),
        "cases": ("Cases", f"Failed and flagged cases are first{by_doubt}."),
        "lesions": ("Lesions", "Each connected piece of a mask has a row, under the number that its picture shows."),
        "validation": ("Held-out cases", "The lowest mean Dice is first. validation.csv has every score."),
    }
    for key, (title, caption) in titles.items():
        by_case = grouped(saved.rows(f"{key}.csv"), "case")
        shown = sorted(by_case, key=lambda case: place.get(case, len(place)))[:MAX_CASES]
        rows = [row for case in shown for row in by_case[case]]
        if len(rows) > MAX_ROWS:
            rows = rows[:MAX_ROWS]
            rest = f" This page holds the first {MAX_ROWS:,} of {len(saved.rows(f'{key}.csv')):,} rows."
        else:
            rest = f" This page holds the first {len(shown):,} of {len(by_case):,} cases." * (len(shown) < len(by_case))
        if rows:
            rows = _as_shown(key, rows)
            whole = caption + (rest and f"{rest} All are in {key}.csv.")
            yield table(key, title, whole, rows, meanings=_meanings(saved.task), anchors=anchors)


def _meanings(task: Task) -> dict[str, str]:
    meanings = {_REASON: "Why the case is flagged or has failed: the file's columns review_reason and message"}
    for region in task.region_names:
        column, since = volume_column(region), "since the patient's previous time point"
        classes = [task.class_names[index - 1] for index in task.indices(region)]
        parts = f": {', '.join(classes)}" * (len(classes) > 1)
        meanings[column] = f"The volume in mL of {region_in_words(region)}{parts}"
        meanings[f"{column}_change"] = f"The change in {column} {since}, in mL"
        meanings[f"{column.removesuffix('_ml')}_percent_change"] = f"The change in {column} {since}, in percent"
    return meanings


def _remarks(row: Row) -> Iterator[str]:
    if (count := number(row.get("lesions"))) and count > 1:
        yield f"{count:,.0f} lesions"
    if row.get("not_assessed"):
        yield f"not assessed: {row['not_assessed']}"
    if row.get("preparation"):
        yield row["preparation"]


def _as_shown(key: str, rows: list[Row]) -> list[Row]:
    """Why a row needs attention follows its name, in one column. Columns that would say little are left out."""
    left_out = {"case", "review_reason", "message"}
    if key == "validation":
        left_out |= {name for name in rows[0] if name.startswith(_MINOR_SCORES)}
    if key == "lesions" or not any(row.get("time_point") for row in rows):
        left_out |= {"patient", "time_point"}
    return [
        {"case": row.get("case", ""), _REASON: "; ".join(filter(None, map(row.get, ("review_reason", "message"))))}
        | {name: cell for name, cell in row.items() if name not in left_out}
        for row in rows
    ]


def _by_dice(dices: dict[str, float], remark: str) -> tuple[tuple[float, ...], Headline]:
    parts = [f"{region} {dice:.3f}" for region, dice in dices.items()] + [remark] * bool(remark)
    return (fmean(dices.values() or [0]),), Headline("Dice " * bool(dices) + " · ".join(parts))


def failures(saved: Saved) -> list[tuple[str, str]]:
    """Those that the job recorded, and failed rows of its tables that it did not."""
    found = [(failure.get("case", ""), failure.get("message", "")) for failure in saved.status.get("failures", ())]
    named = {case for case, _ in found}
    rows: list[Row] = saved.rows("cases.csv") + saved.rows("scores.csv")
    for row in rows:
        if row.get("status") == "failed" and (case := row.get("case", "")) not in named:
            found.append((case, row.get("message", "")))
            named.add(case)
    return found
