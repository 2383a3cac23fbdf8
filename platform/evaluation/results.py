"""What a paper needs of a set of scores: tables, plots and the paragraph that says how they were made."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from omtseg import storage
from omtseg.metrics.cases import FAILED, MISSING, CaseScores
from omtseg.metrics.rules import WORST_HD95_MM
from omtseg.metrics.statistics import MIN_PATIENTS, RESAMPLES
from omtseg.metrics.summaries import Models, patients_of, region_names, subsets, summarise_cases
from omtseg.report.paper_tables import as_latex, as_markdown, comparison_tables, summary_tables
from omtseg.report.prose import counted, listed
from omtseg.report.score_plots import score_plots
from omtseg.storage.markup import one_line
from omtseg.storage.outputs import OutputFolder
from omtseg.storage.tables import encode_csv

Row = dict[str, Any]

_P_VALUES = ("p", "p_holm")  # which rounding could turn into 0


def write_table(outputs: OutputFolder, name: str, rows: Sequence[Row]) -> None:
    """Write a table to six decimals. With no rows, remove the one that an earlier command may have left."""
    rounded = [
        {key: round(v, 6) if isinstance(v, float) and key not in _P_VALUES else v for key, v in row.items()}
        for row in rows
    ]
    _write(outputs, name, encode_csv(rounded) if rows else b"")


def write_results(outputs: OutputFolder, models: Models, comparison: Sequence[Row] = (), by: str = "") -> list[Row]:
    """Write table.csv, table.md, table.tex and the plots, and return the rows of the first."""
    parts = list(subsets(models))
    rows = [
        {"model": part.model, "split": part.split, "group": part.group} | asdict(summary)
        for part in parts
        for summary in summarise_cases(part.cases, part.split)
    ]
    write_table(outputs, "table.csv", rows)
    tables = summary_tables(_as_text(rows), by) + comparison_tables(_as_text(comparison), next(iter(models)), by)
    for name, written_as in (("table.md", as_markdown), ("table.tex", as_latex)):
        _write(outputs, name, written_as(tables).encode() if tables else b"")
    plots = score_plots(parts) if rows else {}
    for name, plot in plots.items():
        outputs.write(name, plot)
    remove_outdated(outputs, "plots", keep=plots)
    return rows


def remove_outdated(outputs: OutputFolder, folder: str, keep: Collection[str]) -> None:
    """Remove the results in a subfolder that this command did not make. A user's files stay."""
    for name in (f"{folder}/{storage.name(path)}" for path in storage.list_files(outputs.path(folder))):
        is_current = name in keep or re.sub(r"\.omtseg(-\d+)?\.", ".", name) in keep
        if not is_current and not outputs.is_users(name):
            outputs.remove(name)


def scoring_methods(models: Models, by: str = "") -> str:
    """How the cases were scored and the models compared, in sentences for a paper. Empty if no case was scored."""
    first, cases = next(iter(models.values())), [case for scores in models.values() for case in scores]
    if not first:
        return ""
    parts = [part for part in subsets({"": first}) if not part.group]
    rules: dict[str, list[str]] = defaultdict(list)
    for rule in sorted({case.rule for case in first}, key=lambda rule: rule.name):
        terms = f"{counted(rule.dilation, 'dilation')}, lesions of up to {rule.ignored_mm3:g} mm³ ignored"
        rules[terms].append(rule.name)
    sentences = [
        f"The masks of {listed([_cases(part.cases, part.split) for part in parts])} were scored on the scans' own "
        f"voxel grids, for {listed(region_names(first))}, by the Dice coefficient and the 95th-percentile "
        "Hausdorff distance (HD95).",
        "Both were also computed lesion by lesion, as in the BraTS 2023 challenge ("
        + "; ".join(f"{listed(names)}: {terms}" for terms, names in rules.items())
        + ").",
        f"A region that was empty in both masks scored Dice 1 and HD95 0 mm; a region empty in only one, a missed "
        f"lesion and a false lesion scored 0 and {WORST_HD95_MM:g} mm.",
    ]
    if moved := {case.case for case in cases if case.reference_moved}:
        sentences.append(
            f"In {counted(len(moved), 'case')}, the reference was moved to the mask's grid by the rigid registration "
            "of the scan that it was drawn on."
        )
    if missing := sum(case.status == MISSING for case in cases):
        sentences.append(f"Missing predictions ({missing}) were counted as empty.")
    if failed := sum(case.status == FAILED for case in cases):
        sentences.append(f"Predictions that could not be scored ({failed}) were given the worst scores.")
    for region in region_names(first):
        if left_out := {case.case for case in cases if region in case.regions and not case.counts_in(region)}:
            sentences.append(
                f"{region} was not assessed in {counted(len(left_out), 'case')} that lacked a sequence which it needs; "
                f"the statistics of {region} leave those out."
            )
    if apart := ["split"] * (len(parts) > 1) + [by] * bool(by):
        sentences.append(f"Results are given by {listed(apart)}.")
    if max(len(set(patients_of(part.cases))) for part in parts) < MIN_PATIENTS:
        return " ".join([*sentences, f"With fewer than {MIN_PATIENTS} patients, no interval or test was computed."])
    sentences.append(
        f"The 95% confidence intervals of means are percentile bootstrap intervals from {RESAMPLES:,} resamples of the "
        f"patients, and are given for {MIN_PATIENTS} or more patients."
    )
    if len(models) > 1:
        name, *others = models
        sentences.append(
            f"The model {name} was compared with {listed(others)} on the same cases, by the mean paired difference "
            "with its bootstrap interval and by the two-sided Wilcoxon signed-rank test on each patient's mean "
            "difference. P-values were adjusted by Holm's method over all models, regions and scores"
            + (f", and separately over the comparisons within each {by}." if by else ".")
        )
    return " ".join(sentences)


def write_methods(outputs: OutputFolder, *paragraphs: str) -> None:
    _write(outputs, "methods.txt", "\n".join(f"{one_line(text)}\n" for text in paragraphs if text).encode())


def _cases(cases: Sequence[CaseScores], split: str) -> str:
    patients = len(set(patients_of(cases)))
    return counted(len(cases), f"{split} case") + (f" of {counted(patients, 'patient')}" * (patients < len(cases)))


def _as_text(rows: Sequence[Row]) -> list[dict[str, str]]:
    return [{key: "" if value is None else str(value) for key, value in row.items()} for row in rows]


def _write(outputs: OutputFolder, name: str, content: bytes) -> None:
    if content:
        outputs.write(name, content)
    else:
        outputs.remove(name)
