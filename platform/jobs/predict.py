"""Segment a data set into a folder of masks. A rerun does only new or changed cases."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omtseg.config.layers import key_of
from omtseg.data import storage
from omtseg.data.case import Case, read_case
from omtseg.data.files import CaseFiles
from omtseg.data.labels import check_scheme
from omtseg.data.masks import read_note
from omtseg.data.tables import read_csv, write_csv
from omtseg.errors import InputError
from omtseg.infer.result import Segmentation
from omtseg.infer.segmenter import describe
from omtseg.jobs.check import Reading, content_key
from omtseg.jobs.segmenting import Row, Segmenting
from omtseg.models.assembly import check_settings
from omtseg.report import figure_path, recording, require_shared
from omtseg.report.figures import case_figure

COLUMNS = (
    *("case", "status", "message", "review", "review_reason", "doubt", "wt_ml", "tc_ml", "et_ml", "agreement"),
    *("et_removed_ml", "folds", "mass_error", "enlarged_ratio", "labels", "trained_on", "model", "seconds"),
)
SAVE_SECONDS = 30.0


@dataclass(frozen=True)
class _Predicting(Segmenting):
    out: str
    probabilities: bool
    overwrite: bool

    def begin(self, files: CaseFiles) -> tuple[Case, Any] | Row:
        require_shared(self.out)
        # The source is hashed, so a mask that is passed on reveals no path.
        origin = {"input": content_key(files, with_label=False), "source": key_of(files.scan_paths)}
        path = _mask_path(self.out, files.name)
        if storage.exists(path):
            try:
                note, intact = read_note(path)
            except InputError:
                note, intact = None, False
            if (conflict := self._conflict(note, intact, origin)) and not self.overwrite:
                raise InputError(f"{path} {conflict}, so it was left alone. Choose another OUT, or add --overwrite.")
            complete = not self.probabilities or storage.exists(self._probabilities_path(files.name))
            if note and not conflict and complete and (note["input"], note["labels"]) == (origin["input"], self.labels):
                return {**note["row"], "case": files.name, "reused": True}
        try:
            return read_case(files, self.description.settings.data.modalities), origin
        except InputError as error:
            if isinstance(error, storage.StorageError) or not storage.exists(path):
                raise
            raise InputError(f"{error} {path} is from an earlier run, and may be outdated.") from None

    def _conflict(self, note: Mapping[str, Any] | None, intact: bool, origin: Mapping[str, str]) -> str | None:
        if note is None or "input" not in note:
            return "was not written by `omtseg predict`, or has been edited"
        if not intact:
            return "has been edited"
        if note["model"] != self.description.id:
            return "was made by another model, or with other settings"
        if note["input"] != origin["input"] and note["source"] != origin["source"]:
            return "belongs to another case of the same name"
        return None

    def end(self, result: Segmentation, carried: Any) -> Row:
        case = result.case
        picture = case_figure(case.image[0], case.spacing_mm, result.depth, None, result.cube, result.cube_depth)
        storage.write_bytes(figure_path(self.out, case.name), picture)
        if self.probabilities:
            storage.write_bytes(self._probabilities_path(case.name), case.frame.encode(result.probabilities))
        else:
            storage.remove(self._probabilities_path(case.name))  # those of an earlier mask would mislead
        result.save(_mask_path(self.out, case.name), **carried)  # last, so that a mask means a finished case
        return result.row

    def _probabilities_path(self, name: str) -> str:
        return storage.join(self.out, "probabilities", f"{name}_probabilities.nii.gz")


def predict(
    model: str,
    data: str,
    out: str,
    *,
    reading: Reading = Reading(),
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    probabilities: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> list[Row]:
    """Write OUT/<case>.nii.gz, cases.csv and report.html, and return the rows of the cases in `data`.

    `reading.labels` is the scheme in which masks are written. A failed case has the status "failed".
    """
    model, out = storage.absolute(model), storage.absolute(out)
    description = describe(model, overrides or {})
    settings = description.settings
    check_settings(settings, trust_code=trust_code)
    labels = check_scheme(reading.labels or description.labels)
    _saved_rows(out)  # refuses somebody else's cases.csv before anything is written beside it
    with recording(out, "predict", {"model": description.id, **settings.model_dump(mode="json")}) as status:
        found = reading.find(data, settings.data.modalities)
        _protect_inputs(found.cases, out)
        job = _Predicting(model, description, device, trust_code, labels, out, probabilities, overwrite)
        rows: dict[str, Row] = {}
        for problem in found.problems:
            earlier = rows.get(problem.case, {}).get("message", "")
            rows[problem.case] = {
                "case": problem.case,
                "status": "failed",
                "message": f"{earlier} {problem.message}".strip(),
            }
        saved_at = time.monotonic()
        try:
            for row in job.rows(found.cases, "Predicting"):
                rows[row["case"]] = row
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    _save_rows(out, rows)
                    saved_at = time.monotonic()
        finally:
            status.failures += [
                {"case": name, "message": row["message"]}
                for name, row in sorted(rows.items())
                if row["status"] == "failed"
            ]
            _save_rows(out, rows)
        return [rows[name] for name in sorted(rows)]


def _protect_inputs(cases: Sequence[CaseFiles], out: str) -> None:
    """No option lets a mask replace a scan or a reference."""

    def real(path: str) -> str:
        return path if storage.is_remote(path) else os.path.realpath(path)

    masks = {real(_mask_path(out, files.name)) for files in cases}
    for files in cases:
        for path in filter(None, [*files.scan_paths, files.label]):
            if real(path) in masks and not _is_our_mask(path):
                raise InputError(f"A mask would replace {path}, which is one of the input files. Choose another OUT.")


def _is_our_mask(path: str) -> bool:
    try:
        return read_note(path)[1]
    except InputError:
        return False


def _mask_path(out: str, name: str) -> str:
    return storage.join(out, f"{name}.nii.gz")


def _saved_rows(out: str) -> dict[str, Row]:
    path = storage.join(out, "cases.csv")
    if not storage.exists(path):
        return {}
    remedy = (
        "Move it away, and the rows of the cases that you predict come back from their masks; or choose another OUT."
    )
    try:
        rows = read_csv(path)
    except InputError as error:
        raise InputError(f"{error} {remedy}") from None
    if rows and not {"case", "status", "review", "model"} <= rows[0].keys():
        raise InputError(f"{path} does not have the columns that `omtseg predict` writes. {remedy}")
    return {row["case"]: dict(row) for row in rows}


def _save_rows(out: str, rows: Mapping[str, Row]) -> None:
    """Merge into cases.csv. Other cases' rows, columns that a user added, and a kept mask's figures all stay."""
    merged = _saved_rows(out)
    columns = list(dict.fromkeys([*COLUMNS, *(column for row in merged.values() for column in row)]))
    for name, row in rows.items():
        ours = [column for column in COLUMNS if column in row or row["status"] != "failed"]
        merged[name] = merged.get(name, {}) | {column: row.get(column) for column in ours}
    write_csv(storage.join(out, "cases.csv"), [merged[name] for name in sorted(merged)], columns)
