"""report.html: one page that needs no network and no other file."""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jinja2

from omtseg import storage
from omtseg.report import curves, sections, sweep_plots
from omtseg.report.colours import class_colours, error_colours
from omtseg.report.figures import figure_name
from omtseg.report.saved import Saved, read_saved
from omtseg.storage.outputs import OutputFolder

# Pictures are most of the page's size, at about 25 kB each.
MAX_FIGURES = 150
_TEMPLATES = Path(__file__).with_name("templates")


def write_report(folder: str) -> str:
    """Rebuild FOLDER/report.html from the files that are saved there, and return its path."""
    saved = read_saved(folder)
    ranked = sections.ranked_cases(saved)
    on_disk = {storage.name(path) for path in storage.list_files(storage.join(folder, "figures"))}
    # A failed case's picture would be that of an earlier mask, which may be another patient's.
    failed = {row["case"] for row in saved.tables["cases"] if row["status"] == "failed" and not saved.tables["scores"]}
    pictured = [case for case in ranked if storage.name(figure_name(case)) in on_disk and "/" not in case]
    pictured = [case for case in pictured if case not in failed]
    outputs, wanted = OutputFolder(folder), pictured[:MAX_FIGURES]
    with ThreadPoolExecutor(8) as pool:  # On S3 the time is all latency.
        read = zip(wanted, pool.map(outputs.read, map(figure_name, wanted)), strict=True)
        shown = {case: image for case, image in read if image is not None}
    has_truth = bool(saved.tables["scores"] or saved.tables["validation"])
    script = (_TEMPLATES / "report.js").read_text("utf-8")

    page = _template().render(
        status=saved.status,
        folder=storage.name(storage.absolute(folder)),
        duration=_duration(saved.status.get("seconds") or 0),
        notes=[*saved.status.get("notes", ()), *saved.unreadable],
        failures=_failures(saved),
        max_failures=sections.MAX_CASES,
        tiles=sections.tiles(saved),
        summary_tables=sections.summary_tables(saved),
        case_tables=sections.case_tables(saved, ranked),
        charts=curves.learning_curves(
            saved.tables["history"],
            sweep_plots.trial_values(sections.ranked_trials(saved)),
            saved.task.region_names,
        ),
        score_plots=sweep_plots.score_plots(sections.ranked_trials(saved)),
        plot=curves,
        figures=[(case, ranked[case], _base64(image)) for case, image in shown.items()],
        figure_numbers={case: index for index, case in enumerate(shown)},
        figure_count=len(pictured) - len(wanted) + len(shown),
        has_truth=has_truth,
        legend=error_colours(saved.task).legend if has_truth else class_colours(saved.task),
        best_yaml=saved.best_yaml,
        settings=list(_flattened(saved.status.get("settings") or {})),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    # File names that are not valid Unicode reach Python as lone surrogates.
    return outputs.write("report.html", page.encode(errors="backslashreplace"))


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html")


def _failures(saved: Saved) -> list[tuple[str, str]]:
    """Those that the job recorded, and failed rows of its tables that it did not."""
    failures = [(failure.get("case", ""), failure.get("message", "")) for failure in saved.status.get("failures", ())]
    named = {case for case, _ in failures}
    for row in saved.tables["cases"] + saved.tables["scores"]:
        if row.get("status") == "failed" and (case := row.get("case", "")) not in named:
            failures.append((case, row.get("message", "")))
            named.add(case)
    return failures


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, as `--set` takes them."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
