"""report.html: one page that needs no network and no other file."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from omtseg import storage
from omtseg.errors import InputError
from omtseg.report import cases, change, evaluation, sweep, training
from omtseg.report.blocks import TEMPLATES, render
from omtseg.report.gallery import Gallery
from omtseg.report.saved import Row, Saved, number
from omtseg.storage.outputs import OutputFolder

MAX_FIGURES = 150
# For the pictures and the plots. The tables with rows for each case have limits of their own.
MAX_PICTURE_BYTES = 7_000_000


def write_report(folder: str) -> str:
    """Rebuild FOLDER/report.html from the files that are saved there, and return its path."""
    saved = Saved(folder)
    ranked, trials = cases.ranked_cases(saved), sweep.ranked_trials(saved)
    tiles = [*evaluation.tiles(saved), *cases.tiles(saved), *training.tiles(saved), *sweep.tiles(trials)]
    summaries = [
        *evaluation.sections(saved),
        *sweep.sections(trials, saved.text("best.yaml")),
        *training.sections(saved, sweep.trial_values(trials)),
    ]
    gallery = Gallery.read(saved, ranked, MAX_FIGURES, MAX_PICTURE_BYTES - sum(len(part.html) for part in summaries))
    sections = [
        *summaries,
        *cases.sections(saved, ranked, gallery.anchors),
        *change.sections(saved),
        *gallery.sections(),
    ]
    if not saved.has_results:
        remedy = "Give the output folder of train, predict, measure, evaluate or tune."
        raise InputError(" ".join([f"{folder} holds no results.", *saved.unreadable, remedy]))
    script = (TEMPLATES / "report.js").read_text("utf-8")
    page = render(
        "page.html",
        status=saved.status,
        folder=storage.name(storage.absolute(folder)),
        duration=_duration(saved.status.get("seconds") or 0),
        notes=[*saved.status.get("notes", ()), *saved.unreadable],
        failures=cases.failures(saved),
        max_failures=cases.MAX_CASES,
        tiles=tiles,
        sections=sections,
        settings=_settings(saved, trials),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # File names that are not valid Unicode reach Python as lone surrogates.
    return OutputFolder(folder).write("report.html", page.encode(errors="backslashreplace"))


def _settings(saved: Saved, trials: list[Row]) -> list[tuple[str, str]]:
    """The command's settings, corrected by what a sweep or a time limit made of them."""
    settings = dict(_flattened(saved.status.get("settings") or {}))
    command = saved.status.get("command")
    if command == "train":
        for key, ran in training.epochs_run(saved).items():
            if key in settings and number(ran) != number(settings[key]):
                settings[key] = f"{ran} ran, of {settings[key]} asked for"
    swept = {}
    for key in sweep.swept_settings(trials) if command == "tune" else ():
        settings = {name: value for name, value in settings.items() if not f"{name}.".startswith(f"{key}.")}
        values = list(dict.fromkeys(row[key] for row in trials if row.get(key)))
        swept[key] = f"swept: {', '.join(values) if len(values) <= 12 else f'{len(values)} values'}"
    return [*swept.items(), *settings.items()]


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
