"""What a run remembers about its cases, so that none is checked twice, and none is renamed."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from omtseg import storage
from omtseg.runs.cases.checking import CheckedCase, Surveyed
from omtseg.runs.folder import Run
from omtseg.storage.keys import key_of

CHECKS_VERSION = 4  # raise it when a check changes, so that cases are checked again
SAVE_SECONDS = 2.0
_SAVING_SHARE = 0.05  # of the time, at most, as the file grows

_ETAG_NAMES = "etag_names.json"
_BY_VERSION = TypeAdapter(dict[str, Surveyed])


class SurveyCache:
    """The sound cases, by their files' version. It is saved as it grows, and a damaged one is made again."""

    def __init__(self, run: Run, *options: object) -> None:
        self._path = run.path("cache", f"survey-{key_of(CHECKS_VERSION, *options)}.json")
        self._cases: dict[str, Surveyed] = {}
        with suppress(FileNotFoundError, ValidationError):
            self._cases = _BY_VERSION.validate_json(storage.read_bytes(self._path))
        self._unsaved = False
        self._due = time.monotonic() + SAVE_SECONDS

    def get(self, version: str) -> Surveyed | None:
        return self._cases.get(version)

    def add(self, version: str, surveyed: Surveyed) -> None:
        self._cases[version] = surveyed
        self._unsaved = True
        if time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            started = time.monotonic()
            storage.write_bytes(self._path, _BY_VERSION.dump_json(dict(sorted(self._cases.items()))))
            self._unsaved = False
            self._due = time.monotonic() + max(SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)


def etag_names(run: Run, cases: Sequence[CheckedCase]) -> dict[str, str]:
    """The names that the first release gave to cases on S3, by their content. Its stages are named after them.

    It hashed ETags, and its own survey lists them. They are noted while they still hold, so that the scans can be
    moved afterwards.
    """
    names: dict[str, str] = run.read_rebuildable(_ETAG_NAMES) or {}
    if candidates := possible_etag_names(run, [case for case in cases if case.key not in names]):
        modalities = run.record()["settings"]["data"]["modalities"]
        surveys = (f"survey-{key_of(modalities, trust)}.json" for trust in (False, True))
        known = {key for name in surveys for key in run.read_rebuildable("cache", name) or ()}
        if found := {key: name for key, name in candidates.items() if name in known}:
            return keep_etag_names(run, found)
    return names


def possible_etag_names(run: Run, cases: Iterable[CheckedCase]) -> dict[str, str]:
    """What `etag_names` would be if the first release read these very files."""
    if run.record().get("case_keys") == "content":
        return {}
    return {case.key: case.version for case in cases if case.version != case.key}


def keep_etag_names(run: Run, found: dict[str, str]) -> dict[str, str]:
    names: dict[str, str] = (run.read_rebuildable(_ETAG_NAMES) or {}) | found
    storage.write_json(run.path(_ETAG_NAMES), names)
    return names
