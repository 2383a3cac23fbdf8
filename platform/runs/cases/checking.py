"""Read every case with every check, before any compute is spent on it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from omtseg import storage
from omtseg.cluster.fanout import LOST, explain, fan_out
from omtseg.data.content import content_key, etag_key
from omtseg.data.find.files import CaseFiles, Found, SeriesUse
from omtseg.data.survey import CaseSummary, find_duplicates, hold_binary_masks, survey_case
from omtseg.errors import Failure, InputError

DIGEST_THREADS = 16


@dataclass(frozen=True)
class CheckedCase:
    files: CaseFiles
    key: str  # changes with the content of the case's files, and with how they are read
    version: str  # changes whenever `key` does, and needs no download
    summary: CaseSummary


@dataclass(frozen=True)
class Surveyed:
    key: str
    summary: CaseSummary


class Cache(Protocol):
    """Earlier results, by the version of their files."""

    def get(self, version: str) -> Surveyed | None: ...

    def add(self, version: str, surveyed: Surveyed) -> None: ...


@dataclass(frozen=True)
class CheckedData:
    entries: list[CheckedCase]
    problems: list[Failure]
    duplicates: list[list[str]]
    notes: list[str]  # about files that were passed over, or chosen among several
    sequences: tuple[str, ...]
    series: list[SeriesUse]  # of DICOM input, with what each was taken for


def version_of(files: CaseFiles) -> str:
    return etag_key(files, with_label=True) or content_key(files, with_label=True)


def check_cases(found: Found, cache: Cache | None = None) -> CheckedData:
    """Read the cases, and list every problem. With a `cache`, cases get keys, and none is read twice."""
    versions = dict.fromkeys((files.name for files in found.cases), "")
    results: dict[str, Surveyed] = {}
    if cache is not None:
        etags = storage.etags(path for files in found.cases for path in _paths(files))  # a request for 1,000 files
        with ThreadPoolExecutor(DIGEST_THREADS) as threads:
            listed = threads.map(partial(_version_if_readable, etags=etags), found.cases)
            versions = dict(zip(versions, listed, strict=True))
        for files in found.cases:
            if (known := cache.get(versions[files.name])) and not (files.label_problem or files.twins):
                results[files.name] = Surveyed(known.key, known.summary.model_copy(update={"name": files.name}))
    new = [(files, versions[files.name]) for files in found.cases if files.name not in results]
    survey = partial(_survey, modalities=found.sequences)
    for result in fan_out(survey, new, "Checking", seconds_each=0.15, lost=lambda case: _unread(case[0], LOST)):
        results[result.summary.name] = result
        if cache is not None and result.key and not result.summary.problems:
            cache.add(versions[result.summary.name], result)

    entries = [
        CheckedCase(
            files, key=results[files.name].key, version=versions[files.name], summary=results[files.name].summary
        )
        for files in found.cases
    ]
    if not any(files.trust for files in found.cases) and hold_binary_masks(entry.summary for entry in entries):
        entries = list(map(_refused_as_binary, entries))
    problems = [Failure(case=problem.case, message=problem.message) for problem in found.problems]
    problems += [Failure(case=entry.files.name, message=text) for entry in entries for text in entry.summary.problems]
    duplicates = find_duplicates(entry.summary for entry in entries)
    return CheckedData(
        entries,
        problems,
        duplicates,
        notes=found.notes + found.left_out,
        sequences=found.sequences,
        series=found.series,
    )


def _refused_as_binary(case: CheckedCase) -> CheckedCase:
    summary = case.summary
    if not any(summary.class_ml.values()):
        return case
    problem = (
        f"{summary.name}: {case.files.label} holds only the value 1, and no label here has another, so these seem to "
        f"be binary masks and not {summary.scheme}. Use --labels binary. If the scheme is right, pass --trust-names."
    )
    update = {"problems": [*summary.problems, problem], "region_ml": None, "review_reasons": []}
    return replace(case, summary=summary.model_copy(update=update))


def _paths(files: CaseFiles) -> list[str]:
    return [*files.stored_paths, *filter(None, [files.label])]


def downloading_once(files: CaseFiles) -> AbstractContextManager[None]:
    """Within the block, one download of each file on S3 gives its voxels, its digest and its version."""
    return storage.holding(_paths(files))


def _version_if_readable(files: CaseFiles, etags: Mapping[str, str | None]) -> str:
    try:
        with storage.holding(known={path: storage.Held(etag=etags.get(path)) for path in _paths(files)}):
            return version_of(files)
    except storage.OutageError:
        raise
    except InputError:
        return ""  # the survey will name the file


def _survey(case: tuple[CaseFiles, str], modalities: Sequence[str]) -> Surveyed:
    files, version = case
    try:
        with downloading_once(files):
            summary = survey_case(files, modalities)
            remote = any(map(storage.is_remote, _paths(files)))
            return Surveyed(content_key(files, with_label=True) if version and remote else version, summary)
    except Exception as error:  # one bad case never stops a batch
        return _unread(files, explain(error))


def _unread(files: CaseFiles, message: str) -> Surveyed:
    summary = CaseSummary(name=files.name, labelled=files.label is not None, problems=[f"{files.name}: {message}"])
    return Surveyed("", summary)
