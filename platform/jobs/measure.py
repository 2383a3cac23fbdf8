"""`measure`: the volumes, the lesions and their change over time, for any masks."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from omtseg import storage
from omtseg.cluster.fanout import fan_out
from omtseg.config.schemes import SCHEMES, is_glioma
from omtseg.config.task import Task
from omtseg.data.find.files import CaseFiles, Visit
from omtseg.data.find.masks import MaskFile, find_masks, find_predictions
from omtseg.data.find.options import ReadOptions
from omtseg.data.find.patients import infer_patients
from omtseg.data.labels import volume_column
from omtseg.errors import InputError
from omtseg.infer.case_table import CaseTable, Source, rows_by_case
from omtseg.infer.follow_up import visit_cells
from omtseg.jobs.measure_case import MaskJob, Measured, Row, lost_mask, measure_mask
from omtseg.report import recording
from omtseg.storage.keys import key_of
from omtseg.storage.outputs import OutputFolder, require_folder_name

__all__ = ["measure"]


def measure(masks: str, out: str, *, scans: str | None = None, reading: ReadOptions = ReadOptions()) -> list[Row]:
    """Write cases.csv, lesions.csv and report.html to `out`, and return the rows of cases.csv. No mask is changed.

    A case that fails has the status "failed". A row's `lesion_rows` are its rows of lesions.csv.

    Args:
        masks: a folder of masks from any tool, one mask, a labelled data set or a manifest.
        scans: the masks' scans, if they lie elsewhere. Pictures then show them, and every lesion has its side.
        reading: `labels` is the scheme of the masks that do not state their own.

    Example:
        rows = measure("corrected", "volumes", scans="data/test")
        rows[0]["wt_ml"], rows[0]["lesion_rows"][0]["longest_mm"]
    """
    masks, out = storage.absolute(str(masks)), storage.absolute(str(out))
    require_folder_name(out)
    _require_own_folder(out)
    if not (files := find_masks(masks, reading.task)):
        raise InputError(f"{masks} holds no masks. Give a mask, a folder of masks or a labelled data set.")
    # A correction that was saved beside a prediction, say as .seg.nrrd, takes its place.
    files = find_predictions(masks, files, reading.task) | files
    scanned = _find_scans(scans, reading, files) if scans else {}
    if not scans:
        with suppress(InputError):  # a folder of masks has none
            scanned = _find_scans(masks, reading, files)
    table, beside = CaseTable(out), rows_by_case(masks)
    settings = {"labels": reading.task.name} if reading.task else {}
    with recording(out, "measure", settings) as status:
        jobs = [
            MaskJob(
                case=case,
                file=file,
                scans=scanned.get(case),
                row=beside.get(case),
                out=out,
                declared=bool(reading.task),
                trust=reading.trust,
            )
            for case, file in files.items()
        ]
        results = _measured(jobs)
        if again := _to_read_as_binary(jobs, results):
            status.notes.append("The masks hold only the value 1, so they are read as binary.")
            results |= _measured(again)
        tasks = Counter(result.task for result in results.values() if result.task)
        status.task = max(tasks, key=lambda task: (len(task.classes), tasks[task]), default=None)
        visits = _visits(files, scanned, beside)
        rows = [_with_zeros(results[case], status.task) for case in sorted(results)]
        for row in rows:
            case = row["case"]
            # A row that is as before keeps a user's changes.
            key = key_of(row)
            source = Source(masks, files[case].path, input=key, mask_digest=key, visit=visits[case])
            table.add(row, source.without_paths() if case in scanned and scanned[case].series else source)
        departed = table.departed_from(masks, files)
        table.save(dict.fromkeys(departed, False))
        status.failures += [{"case": r["case"], "message": r["message"]} for r in rows if r["status"] == "failed"]
        return rows


def _require_own_folder(out: str) -> None:
    """The tables and the report would take the place of another command's."""
    command = json.loads(OutputFolder(out).read("status.json") or b"{}").get("command", "measure")
    if command != "measure":
        raise InputError(f"{out} holds the results of `omtseg {command}`. Choose another OUT.")


def _find_scans(data: str, reading: ReadOptions, masks: Mapping[str, MaskFile]) -> dict[str, CaseFiles]:
    found = replace(reading, trust=True).find(data, None, partial=True)
    scans = {
        files.name: files
        for files in found.cases
        if files.name in masks and masks[files.name].path not in files.scan_paths
    }
    if not scans:
        raise InputError(f"No case in {data} has the name of a mask, such as {min(masks)}. Name each <case>.nii.gz.")
    return scans


def _measured(jobs: list[MaskJob]) -> dict[str, Measured]:
    results = fan_out(measure_mask, jobs, "Measuring", seconds_each=0.3, lost=lost_mask)
    return {result.row["case"]: result for result in results}


def _to_read_as_binary(jobs: list[MaskJob], results: Mapping[str, Measured]) -> list[MaskJob]:
    """The masks of which only a BraTS id made one tissue, if no mask has another value."""
    guessed = [job for job in jobs if not job.declared and not results[job.case].states_scheme]
    if {value for job in guessed for value in results[job.case].values} != {1}:
        return []
    binary = SCHEMES["binary"]
    return [
        replace(job, file=replace(job.file, scheme=binary))
        for job in guessed
        if (task := results[job.case].task) and is_glioma(task)
    ]


def _with_zeros(result: Measured, usual: Task | None) -> Row:
    """An empty mask needs no scheme, and has the regions of the others."""
    if result.task or result.row["status"] == "failed":
        return result.row
    return result.row | dict.fromkeys(map(volume_column, (usual or SCHEMES["binary"]).region_names), 0.0)


def _visits(
    masks: Mapping[str, MaskFile], scanned: Mapping[str, CaseFiles], beside: Mapping[str, Row]
) -> dict[str, dict[str, str]]:
    """Each case's patient and time point: those in the cases.csv beside its mask, or its scans', or its name's."""
    names = list(masks)
    visits = {}
    for case, patient in zip(names, infer_patients([((), case) for case in names], names), strict=True):
        by_name = CaseFiles(case, {"mask": masks[case].path}, patient=patient.name, patient_source=patient.source)
        files, row = scanned.get(case, by_name), beside.get(case, {})
        if row.get("time_point"):
            files = replace(files, patient=row.get("patient") or files.patient, visit=Visit(row["time_point"]))
        visits[case] = visit_cells(files)
    return visits
