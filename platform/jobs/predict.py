"""Segment a data set into a folder of masks. A rerun does only new or changed cases."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from omtseg import storage
from omtseg.cluster.fanout import explain
from omtseg.config.task import Task
from omtseg.data import images
from omtseg.data.case import Case, read_case
from omtseg.data.find.files import CaseFiles, Found
from omtseg.data.find.options import ReadOptions
from omtseg.data.mask_notes import keep_corrected_record, keep_record
from omtseg.data.masks import read_note
from omtseg.errors import InputError
from omtseg.infer.case_table import COLUMNS, REMOVED_TABLE, CaseTable, Source, mask_path
from omtseg.infer.earlier_mask import OF_ANOTHER_CASE, EarlierMask, Origin
from omtseg.infer.inputs import named_case
from omtseg.infer.result import Segmentation, written_task
from omtseg.infer.segmenter import describe
from omtseg.models.assembly import check_settings
from omtseg.report import Status, figure_name, recording
from omtseg.report.figures import case_figure
from omtseg.runs.segmenting import Row, Segmenting
from omtseg.storage.outputs import OutputFolder, locked, require_folder_name, require_shared
from omtseg.storage.tables import CASE_TABLE

__all__ = ["COLUMNS", "names_a_mask", "predict"]

SAVE_SECONDS = 30.0


@dataclass(frozen=True)
class _Plan:
    """What `begin` saw. `replaces` is the digest of the file that the new mask may replace."""

    files: CaseFiles
    origin: Origin
    replaces: str | None
    replaces_another_case: bool


@dataclass(frozen=True)
class _Predicting(Segmenting):
    """Rows carry keys for the command, which takes them out: `input`, `mask_digest` and `replaced_another_case`."""

    out: str
    probabilities: bool
    overwrite: bool
    only_mask: str | None  # the name of the one file to write in `out`, which is then not a folder of results

    def begin(self, files: CaseFiles) -> tuple[Case, Any] | Row:
        if not self.only_mask:
            require_shared(self.out)
        last, earlier = self.description.phases()[-1], EarlierMask.read(self.mask_path(files.name), files.name)
        try:
            origin = Origin.of(files, earlier)
            if earlier and (row := self._row_without_work(earlier, origin, overwrite=self.overwrite)):
                return row
            case = read_case(files, last.task.sequences, working_mm=last.view.working_mm)
        except InputError as error:
            if isinstance(error, storage.StorageError) or earlier is None:
                raise
            raise InputError(f"{error} {earlier.path} is from an earlier run, and may be outdated.") from None
        another = earlier is not None and earlier.conflict(origin, self.description.id) == OF_ANOTHER_CASE
        return case, _Plan(files, origin, replaces=earlier.digest if earlier else None, replaces_another_case=another)

    def _row_without_work(self, earlier: EarlierMask, origin: Origin, *, overwrite: bool) -> Row | None:
        """The case's row if its earlier mask stays, and None if a new one is to replace it."""
        noted, conflict = earlier.noted, earlier.conflict(origin, self.description.id)
        about = {"case": earlier.case, "input": origin.input, "mask_digest": earlier.digest}
        same_scans = noted is not None and earlier.is_of(origin)
        if conflict is None:
            assert noted is not None
            if not same_scans or not self._is_in_scheme(noted.note) or self._lacks_companion(earlier.case):
                return None
            about["mask_digest"] = earlier.remove_copied_text(self._probabilities_name(earlier.case))
            if not self.only_mask:
                earlier.keep_record(origin)
            return noted.row | about | {"reused": True}
        if overwrite:
            return None
        if noted and same_scans and not noted.intact:
            return self.corrected_row(earlier) | about
        message = f"{earlier.path} {conflict}, so it was left alone. Choose another OUT, or add --overwrite."
        # Figures are shown only if they are this case's. They name the model that made them.
        figures = noted.row if noted and same_scans else {}
        return figures | about | {"status": "failed", "message": message, "review": None, "review_reason": None}

    def _is_in_scheme(self, note: Mapping[str, Any]) -> bool:
        if note["labels"] != self.written.name:
            return False
        return "task" not in note or Task.model_validate(note["task"]) == self.written.with_sequences(())

    def corrected_row(self, earlier: EarlierMask) -> Row:
        if not self.only_mask:
            OutputFolder(self.out).remove(figure_name(earlier.case))  # it shows the model's mask
        return earlier.corrected_row() | {"mask_digest": earlier.digest}

    def end(self, result: Segmentation, carried: Any) -> Row:
        """The mask goes first: nothing else can then cost it, and whoever wrote it also writes what belongs to it."""
        plan: _Plan = carried
        name, origin, outputs = plan.files.name, plan.origin, OutputFolder(self.out)
        path = self.mask_path(name)
        content = result.encode({"input": origin.input, "source": origin.source, "sequences": list(plan.files.scans)})
        if not self._put_mask(name, content, plan.replaces):
            rival = EarlierMask.read(path, name)
            if row := rival and self._row_without_work(rival, origin, overwrite=False):
                return row
            raise InputError(f"{path} was written by something else meanwhile, so it was left alone. Predict again.")
        row = result.row | {"input": origin.input, "mask_digest": hashlib.sha256(content).hexdigest()}
        if self.probabilities:
            outputs.write(self._probabilities_name(name), result.case.frame.encode(result.probabilities))
        if self.only_mask:
            return row
        row["replaced_another_case"] = plan.replaces_another_case
        file = images.read(path)
        if (note := file.note()[0]) and note.get("input") == origin.input:
            keep_record(name, file, note, asdict(origin))
        try:
            case = result.case
            picture = case_figure(
                case.image[0],
                case.spacing_mm,
                result.task,
                result.labels,
                cube=result.cube,
                cube_labels=result.cube_labels,
            )
            outputs.write(figure_name(name), picture)
        except (storage.StorageError, storage.OutageError):
            raise
        except Exception as error:  # The mask stands without its picture.
            row["message"] = f"No picture: {explain(error)}"
        return row

    def _put_mask(self, name: str, content: bytes, replaces: str | None) -> bool:
        """Write the mask, unless another command or the user has written to its place since `begin` looked."""
        path = self.mask_path(name)
        # What belongs to an earlier mask would mislead beside this one, also after a kill.
        outdated = [self._probabilities_name(name), *([] if self.only_mask else [figure_name(name)])]
        with locked(path):
            try:
                if storage.digest(path) != replaces:
                    return False
            except FileNotFoundError:
                replaces = None
            for companion in outdated:
                OutputFolder(self.out).remove(companion)
            if replaces is None:
                return storage.create_bytes(path, content)
            storage.write_bytes(path, content)
        return True

    def mask_path(self, name: str) -> str:
        return storage.join(self.out, self.only_mask) if self.only_mask else mask_path(self.out, name)

    def _probabilities_name(self, name: str) -> str:
        if self.only_mask:
            return f"{self.only_mask.removesuffix('.nii.gz')}_probabilities.nii.gz"
        return f"probabilities/{name}_probabilities.nii.gz"

    def _lacks_companion(self, name: str) -> bool:
        """Whether the probabilities are wanted and not there, or the picture is damaged."""
        outputs = OutputFolder(self.out)
        if self.probabilities and not outputs.has(self._probabilities_name(name)):
            return True
        return not self.only_mask and outputs.is_damaged(figure_name(name))


@dataclass(frozen=True)
class _Measuring(Segmenting):
    """The rows that cases would have. Nothing is written."""

    def begin(self, files: CaseFiles) -> tuple[Case, Any]:
        last = self.description.phases()[-1]
        return read_case(files, last.task.sequences, working_mm=last.view.working_mm), None

    def end(self, result: Segmentation, carried: Any) -> Row:
        return result.row


def predict(
    model: str,
    data: str | Mapping[str, str],
    out: str,
    *,
    reading: ReadOptions = ReadOptions(),
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    probabilities: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> list[Row]:
    """Write OUT/<case>.nii.gz, cases.csv and report.html, and return the rows of the cases in `data`.

    `data` is a data set, a manifest, one case's folder, or one case as a mapping from each sequence to its file.
    If `out` ends in .nii.gz, it is the mask of the one case in `data`, and no table or report is written.
    `reading.labels` is the scheme in which masks are written. A failed case has the status "failed".

    Example:
        rows = predict("runs/first/model", "data/test", "masks")
        predict("runs/first/model", {"flair": "a.nii.gz", "t1ce": "b.nii.gz"}, "mask.nii.gz")
    """
    model, out = storage.absolute(model), storage.absolute(out)
    description = describe(model, overrides or {}, trust_code=trust_code)
    settings, sequences = description.settings, description.task.sequences
    check_settings(settings, description.task)
    named = named_case(data, sequences, trust=reading.trust) if isinstance(data, Mapping) else None
    source = named.scan_paths[0] if named else storage.absolute(str(data))

    def find() -> Found:
        return Found([named], []) if named else reading.find(source, sequences)

    only_mask = storage.name(out) if names_a_mask(out) else None
    job = _Predicting(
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
    with recording(out, "predict", {"model": description.id, **settings.model_dump(mode="json")}) as status:
        status.task = job.written
        return _predict_folder(job, find(), source, table, status)


def names_a_mask(out: str) -> bool:
    """Whether OUT is one mask's file. The first release made a folder of such a name, and that stays a folder."""
    return out.endswith(".nii.gz") and not (os.path.isdir(out) or storage.exists(storage.join(out, CASE_TABLE)))


def _predict_file(job: _Predicting, found: Found, data: str) -> list[Row]:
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


def _predict_folder(job: _Predicting, found: Found, data: str, table: CaseTable, status: Status) -> list[Row]:
    _protect_inputs(job, found.cases)
    first_scans = {files.name: files.scan_paths[0] for files in found.cases}
    rows: dict[str, Row] = {}
    sources: dict[str, Source] = {}

    def add(row: Row) -> None:
        name = row["case"]
        sources[name] = Source(data, first_scans.get(name), row.pop("input", None), row.pop("mask_digest", None))
        rows[name] = row
        table.add(row, sources[name], replaced_another_case=row.pop("replaced_another_case", False))

    departed: dict[str, bool] = {}
    saved_at = time.monotonic()
    try:
        for row in _problem_rows(found):
            add(row)
        for row in job.rows(found.cases, "Predicting"):
            add(row)
            if time.monotonic() - saved_at > SAVE_SECONDS:
                table.save()
                saved_at = time.monotonic()
        refused = [files for files in found.cases if rows[files.name]["status"] == "failed"]
        for row in _corrected_before_records(job, refused, table):
            add(row)
        departed = table.departed(data, sources, like=next(iter(found.cases), None))
    finally:
        status.failures += [
            {"case": name, "message": row["message"]} for name, row in sorted(rows.items()) if row["status"] == "failed"
        ]
        table.save(departed)
    if left := sorted(name for name, has_mask in departed.items() if has_mask):
        status.notes.append(
            f"{len(left)} case(s), such as {left[0]}, have been removed from their data set or renamed. "
            f"Their masks stay, and {REMOVED_TABLE} keeps the rows that have left {CASE_TABLE}."
        )
        logging.getLogger(__name__).warning(status.notes[-1])
    return [rows[name] for name in sorted(rows)]


def _problem_rows(found: Found) -> Iterator[Row]:
    messages: dict[str, list[str]] = {}
    for problem in found.problems:
        messages.setdefault(problem.case, []).append(problem.message)
    for case, parts in messages.items():
        yield {"case": case, "status": "failed", "message": " ".join(parts)}


def _corrected_before_records(job: _Predicting, refused: Sequence[CaseFiles], table: CaseTable) -> Iterator[Row]:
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
            note = earlier.noted.note | {"input": origin.input, "source": origin.source, "row": noted_row}
            keep_corrected_record(job.out, name, note, asdict(origin))
            yield job.corrected_row(earlier) | {"input": origin.input}


def _has_volumes_of(saved: Row, row: Row) -> bool:
    """Within what another device may change."""
    volumes_ml = {column: ml for column, ml in row.items() if column.endswith("_ml") and column in saved}
    try:
        return bool(volumes_ml) and all(
            math.isclose(float(saved[column]), ml, rel_tol=0.005, abs_tol=0.01) for column, ml in volumes_ml.items()
        )
    except (TypeError, ValueError):
        return False


def _protect_inputs(job: _Predicting, cases: Sequence[CaseFiles]) -> None:
    """No option lets a mask replace a scan or a reference."""

    def real(path: str) -> str:
        return path if storage.is_remote(path) else os.path.realpath(path)

    masks = {real(job.mask_path(files.name)) for files in cases}
    for files in cases:
        for path in filter(None, [*files.scan_paths, files.label]):
            if real(path) in masks and not _is_our_mask(path, edited_too=not job.overwrite):
                raise InputError(f"A mask would replace {path}, which is one of the input files. Choose another OUT.")


def _is_our_mask(path: str, *, edited_too: bool) -> bool:
    try:
        note, intact = read_note(path)
    except InputError:
        return False
    return intact or (edited_too and note is not None)
