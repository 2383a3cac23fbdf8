"""Read every case with every check, before any compute is spent on it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from omtseg.config.layers import key_of
from omtseg.data import storage
from omtseg.data.discovery import find_cases
from omtseg.data.files import MODALITIES, CaseFiles, Found
from omtseg.data.survey import CaseSummary, find_duplicates, survey_case
from omtseg.errors import InputError
from omtseg.jobs.fanout import LOST, explain, fan_out

DIGEST_THREADS = 16


@dataclass(frozen=True)
class Reading:
    """What the user says about the files: `--labels`, `--channels` and `--trust-names`."""

    labels: str | None = None
    channels: tuple[str, ...] | None = None
    trust: bool = False

    def find(self, data: str, modalities: Sequence[str]) -> Found:
        options: dict[str, Any] = {"labels": self.labels, "channels": self.channels, "trust": self.trust}
        return find_cases(storage.absolute(data), modalities=modalities, **options)


@dataclass(frozen=True)
class Entry:
    files: CaseFiles
    key: str  # changes with the content of the case's files, and with how they are read
    summary: CaseSummary


@dataclass(frozen=True)
class Checked:
    entries: list[Entry]
    problems: list[dict[str, str]]  # each with `case` and `message`
    duplicates: list[list[str]]


def content_key(files: CaseFiles, *, with_label: bool) -> str:
    """Names a case's content, wherever it lies and whatever it is called."""
    paths = [*files.scans.values(), *([files.label] if with_label and files.label else [])]
    try:
        digests = {path: storage.digest(path) for path in dict.fromkeys(paths)}
    except FileNotFoundError as error:
        raise InputError(f"{files.name}: {error.filename or error} is missing. Restore it.") from None
    scans = {modality: digests[path] for modality, path in files.scans.items()}
    return key_of(scans, files.channels, (digests[files.label], files.scheme) if with_label and files.label else None)


def check(
    data: str,
    reading: Reading = Reading(),
    modalities: Sequence[str] = MODALITIES,
    *,
    known: Mapping[str, CaseSummary] | None = None,
) -> Checked:
    """List the cases in `data` and every problem. `known` holds earlier summaries by key, which are not made again."""
    found = reading.find(data, modalities)
    keys = [""] * len(found.cases)
    if known is not None:
        with ThreadPoolExecutor(DIGEST_THREADS) as threads:
            keys = list(threads.map(_key, found.cases))
    summaries = {
        files.name: known[key].model_copy(update={"name": files.name})
        for files, key in zip(found.cases, keys, strict=True)
        if known and key in known and not (files.label_problem or files.twins)
    }
    new = [files for files in found.cases if files.name not in summaries]
    survey = partial(_survey, modalities=modalities)
    for summary in fan_out(survey, new, "Checking", seconds_each=0.15, lost=partial(_unread, message=LOST)):
        summaries[summary.name] = summary

    entries = [Entry(files, key, summaries[files.name]) for files, key in zip(found.cases, keys, strict=True)]
    problems = [{"case": problem.case, "message": problem.message} for problem in found.problems]
    problems += [{"case": name, "message": text} for name in sorted(summaries) for text in summaries[name].problems]
    return Checked(entries, problems, find_duplicates(summaries.values()))


def _key(files: CaseFiles) -> str:
    try:
        return content_key(files, with_label=True)
    except InputError:
        return ""  # the survey will name the file


def _survey(files: CaseFiles, modalities: Sequence[str]) -> CaseSummary:
    try:
        return survey_case(files, modalities)
    except Exception as error:  # one bad case never stops a batch
        return _unread(files, explain(error))


def _unread(files: CaseFiles, message: str) -> CaseSummary:
    return CaseSummary(name=files.name, labelled=files.label is not None, problems=[f"{files.name}: {message}"])
