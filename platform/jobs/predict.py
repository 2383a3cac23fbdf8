"""Segment a data set into a folder of masks. A rerun does only new or changed cases."""

import functools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from omtseg import storage
from omtseg.data.case import Case
from omtseg.data.colour_tables import colour_tables
from omtseg.data.find.files import CaseFiles, Found
from omtseg.data.find.options import ReadOptions
from omtseg.data.mask_notes import keep_corrected_record
from omtseg.data.masks import read_note
from omtseg.errors import InputError
from omtseg.infer.case_table import COLUMNS, NOT_REGIONS, REMOVED_TABLE, CaseTable, Source
from omtseg.infer.earlier_mask import EarlierMask, Origin
from omtseg.infer.follow_up import visit_cells
from omtseg.infer.inputs import named_case
from omtseg.infer.result import Segmentation, written_task
from omtseg.infer.segmenter import describe
from omtseg.jobs.predict_case import Predicting
from omtseg.models.assembly import check_settings
from omtseg.models.included import model_folder
from omtseg.report import Status, recording
from omtseg.runs.segmenting import Row, Segmenting
from omtseg.storage.outputs import OutputFolder, require_folder_name
from omtseg.storage.tables import CASE_TABLE

__all__ = ["COLUMNS", "names_a_mask", "predict"]

Place = str | os.PathLike[str]
Scans = Place | Mapping[str, Place]


@dataclass(frozen=True)
class _Measuring(Segmenting):
    """The rows that cases would have. Nothing is written."""

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        return self.read_case(files), None

    def end(self, result: Segmentation, carried: Any) -> Row:
        return result.row


def predict(
    *paths: Scans | None,
    model: Place | None = None,
    data: Scans | None = None,
    out: Place | None = None,
    reading: ReadOptions = ReadOptions(),
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    probabilities: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> list[Row]:
    """Write OUT/<case>.nii.gz, cases.csv, lesions.csv and report.html, and return the rows of the cases in `data`.

    The `paths` are `data, out` for the included model, or `model, data, out`. Any of them may be given by name.
    `data` is a data set, a manifest, one case's folder, or one case as a mapping from each sequence to its file.
    If `out` ends in .nii.gz, it is the mask of the one case in `data`, and no table or report is written.
    `reading.labels` is the scheme in which masks are written. A failed case has the status "failed". A row's
    `lesion_rows` are its rows of lesions.csv.

    Example:
        rows = predict("data/test", "masks")
        predict("runs/first/model", {"flair": "a.nii.gz", "t1ce": "b.nii.gz"}, "mask.nii.gz")
    """
    model, data, out = _arguments(paths, {"model": model, "data": data, "out": out})
    description = describe(model, overrides or {}, trust_code=trust_code)
    settings, sequences, partial = description.settings, description.task.sequences, description.takes_subsets
    check_settings(settings, description.task)
    named = named_case(data, sequences, trust=reading.trust, partial=partial) if isinstance(data, Mapping) else None
    source = named.scan_paths[0] if named else storage.absolute(str(data))

    def find() -> Found:
        found = Found([named], []) if named else reading.find(source, sequences, partial=partial)
        for note in found.left_out:
            logging.getLogger(__name__).warning(note)
        return found

    only_mask = storage.name(out) if names_a_mask(out) else None
    job = Predicting(
        model=model,
        description=description,
        device=device,
        written=written_task(description.task, reading.task),
        out=storage.parent(out) if only_mask else out,
        probabilities=probabilities,
        overwrite=overwrite,
        only_mask=only_mask,
    )
    if only_mask:
        return _predict_file(job, find(), source)
    require_folder_name(out, remedy="Masks are compressed: end OUT in .nii.gz for one case's mask, or name a folder.")
    table = CaseTable(out)  # refuses somebody else's cases.csv before anything is written beside it
    record = recording(out, "predict", {"model": description.id, **settings.model_dump(mode="json")})
    try:
        found = find()
    except InputError as error:
        message = _without_paths(str(error), source, out)
        if isinstance(error, storage.StorageError) and "DATA/" in message:  # such as a patient's folder
            message = "A file or folder in DATA could not be read. The command's own output names it."
        with suppress(InputError), record:
            raise InputError(message) from None
        raise
    with record as status:
        status.task = job.written
        status.notes += found.left_out
        return _predict_folder(job, found, source, table, status)


def _arguments(paths: Sequence[Any], named: Mapping[str, Any]) -> tuple[str, Scans, str]:
    """The model's folder, the data and the absolute OUT."""
    unnamed = [name for name, value in named.items() if value is None]
    if named["model"] is None and len(paths) < len(unnamed):
        unnamed.remove("model")
    if len(paths) != len(unnamed):
        raise TypeError("predict() takes data and out, or model, data and out.")
    model, data, out = {**named, **dict(zip(unnamed, paths, strict=True))}.values()
    return model_folder(model and os.fspath(model)), data, storage.absolute(os.fspath(out))


def names_a_mask(out: str) -> bool:
    """Whether OUT is one mask's file. The first release made a folder of such a name, and that stays a folder."""
    return out.endswith(".nii.gz") and not (os.path.isdir(out) or storage.exists(storage.join(out, CASE_TABLE)))


def _predict_file(job: Predicting, found: Found, data: str) -> list[Row]:
    names = {files.name for files in found.cases} | {problem.case for problem in found.problems}
    path = job.mask_path("")
    if len(names) > 1:
        raise InputError(f"{path} can hold one mask, and {data} holds {len(names)} cases. Give a folder as OUT.")
    _protect_inputs(job, found.cases)
    rows = [*_problem_rows(found), *job.rows(found.cases, "Predicting")]
    for row in rows:
        row.pop("input", None)
        if row.pop("mask_digest", None) and not storage.exists(path):
            raise InputError(
                f"A worker wrote {path} on its own disk. Write to s3://, or to a disk that all nodes share."
            )
    return rows


def _predict_folder(job: Predicting, found: Found, data: str, table: CaseTable, status: Status) -> list[Row]:
    _protect_inputs(job, found.cases)
    by_name = {files.name: files for files in found.cases}
    may_be_dicom = not found.cases or bool(found.series) or any(files.series for files in found.cases)
    rows: dict[str, Row] = {}
    sources: dict[str, Source] = {}

    def add(row: Row) -> None:
        name = row["case"]
        files = by_name.get(name)
        source = Source(
            data,
            scan=files.scan_paths[0] if files else None,
            input=row.pop("input", None),
            mask_digest=row.pop("mask_digest", None),
            visit=visit_cells(files) if files else {},
        )
        sources[name] = source.without_paths() if may_be_dicom else source
        if row.get("message") and (files.series if files else found.series):
            row["message"] = _without_paths(row["message"], data, job.out)
        rows[name] = row
        table.add(row, sources[name], replaced_another_case=row.pop("replaced_another_case", False))

    departed: dict[str, bool] = {}
    try:
        for row in _problem_rows(found):
            add(row)
        for row in job.rows(job.listed(found.cases), "Predicting"):
            add(row)
            table.save_if_due()
        refused = [files for files in found.cases if rows[files.name]["status"] == "failed"]
        for row in _corrected_before_records(job, refused, table):
            add(row)
        departed = table.departed(data, sources, like=next(iter(found.cases), None))
    finally:
        status.failures += [
            {"case": name, "message": row["message"]} for name, row in sorted(rows.items()) if row["status"] == "failed"
        ]
        table.save(departed)
    _write_colour_tables(job)
    if left := sorted(name for name, has_mask in departed.items() if has_mask):
        status.notes.append(
            f"{len(left)} case(s), such as {left[0]}, have been removed from their data set or renamed. "
            f"Their masks stay, and {REMOVED_TABLE} keeps the rows that have left {CASE_TABLE}."
        )
        logging.getLogger(__name__).warning(status.notes[-1])
    return [rows[name] for name in sorted(rows)]


def _without_paths(message: str, data: str, out: str) -> str:
    """A folder of DICOM is often named after its patient, and OUT may lie within it."""
    for path, name in sorted([(data, "DATA"), (out, "OUT")], reverse=True):
        message = message.replace(path, name) if "/" in path else message
    return message


def _write_colour_tables(job: Predicting) -> None:
    outputs = OutputFolder(job.out)
    for name, content in colour_tables(job.written).items():
        with suppress(FileNotFoundError):
            if storage.read_bytes(outputs.path(name), len(content) + 1) == content:
                continue
        outputs.write(name, content)


def _problem_rows(found: Found) -> Iterator[Row]:
    messages: dict[str, list[str]] = {}
    for problem in found.problems:
        messages.setdefault(problem.case, []).append(problem.message)
    for case, parts in messages.items():
        yield {"case": case, "status": "failed", "message": " ".join(parts)}


def _corrected_before_records(job: Predicting, refused: Sequence[CaseFiles], table: CaseTable) -> Iterator[Row]:
    """The rows of masks whose note an editor dropped before their folder kept records.

    Such a mask no longer names its scans. It is this case's if the model gives these scans the volumes in cases.csv.
    """
    unnoted: dict[str, CaseFiles] = {}
    for files in refused:
        saved = table.standing_row(files.name)
        if saved and saved.get("model") == job.description.id:
            earlier = EarlierMask.read(job.mask_path(files.name), files.name, saved)
            if earlier and earlier.noted and "input" not in earlier.noted.note:
                unnoted[files.name] = files
    if not unnoted:
        return
    measuring = _Measuring(model=job.model, description=job.description, device=job.device, written=job.written)
    for row in measuring.rows(list(unnoted.values()), "Matching edited masks"):
        name = row["case"]
        saved = table.standing_row(name) or {}
        earlier = EarlierMask.read(job.mask_path(name), name, saved)
        if row["status"] == "ok" and _has_volumes_of(saved, row) and earlier and earlier.noted:
            origin = Origin.of(unnoted[name], None)
            noted_row = {key: value for key, value in row.items() if key != "case"}
            note = earlier.noted.note | {**origin.noted, "row": noted_row}
            keep_corrected_record(job.out, name, note, asdict(origin))
            yield job.corrected_row(unnoted[name], earlier) | {"input": origin.input}


def _has_volumes_of(saved: Row, row: Row) -> bool:
    """Within what another device may change."""
    volumes_ml = {column: ml for column, ml in row.items() if column.endswith("_ml") and column not in NOT_REGIONS}
    volumes_ml = {column: ml for column, ml in volumes_ml.items() if column in saved and ml is not None}
    try:
        return bool(volumes_ml) and all(
            math.isclose(float(saved[column]), ml, rel_tol=0.005, abs_tol=0.01) for column, ml in volumes_ml.items()
        )
    except (TypeError, ValueError):
        return False


def _protect_inputs(job: Predicting, cases: Sequence[CaseFiles]) -> None:
    """No option lets a mask replace a scan or a reference."""

    real_folder = functools.lru_cache(maxsize=16)(os.path.realpath)

    def real(path: str) -> str:
        if storage.is_remote(path):
            return path
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)

    masks = {real(job.mask_path(files.name)) for files in cases}
    for files in cases:
        for path in filter(None, [*files.scan_paths, files.label, files.brain]):
            if real(path) in masks and not _is_our_mask(path, edited_too=not job.overwrite):
                raise InputError(f"A mask would replace {path}, which is one of the input files. Choose another OUT.")


def _is_our_mask(path: str, *, edited_too: bool) -> bool:
    try:
        note, intact = read_note(path)
    except InputError:
        return False
    return intact or (edited_too and note is not None)
