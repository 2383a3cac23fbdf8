"""Names for what a case's files hold, so that results follow the content and not the path."""

from collections.abc import Callable
from typing import Any

from omtseg import storage
from omtseg.config.schemes import SCHEMES, task_key
from omtseg.config.task import Task
from omtseg.data import images
from omtseg.data.find.files import CaseFiles
from omtseg.errors import InputError
from omtseg.storage.keys import key_of


def content_key(files: CaseFiles, *, with_label: bool) -> str:
    """Names a case's content, wherever it lies and whatever it is called. It reads every file, on S3 too."""
    return _key(files, with_label, storage.digest)


def etag_key(files: CaseFiles, *, with_label: bool) -> str | None:
    """Changes whenever `content_key` does, and needs no download. None for a case with no file on S3.

    It also changes when the same bytes are uploaded again, so it can show only that a case is unchanged.
    """
    if not any(map(storage.is_remote, _paths(files, with_label))):
        return None
    return _key(files, with_label, lambda path: storage.etag(path) or storage.digest(path))


def _paths(files: CaseFiles, with_label: bool) -> list[str]:
    return [*files.scan_paths, files.label] if with_label and files.label else [*files.scan_paths]


def _key(files: CaseFiles, with_label: bool, digest: Callable[[str], str]) -> str:
    try:
        # A detached header's voxels are in a second file.
        digests = {path: "+".join(map(digest, images.stored_files(path))) for path in _paths(files, with_label)}
    except FileNotFoundError as error:
        raise InputError(f"{files.name}: {error.filename or error} is missing. Restore it.") from None
    scans = {modality: digests[path] for modality, path in files.scans.items()}
    label = (digests[files.label], _meaning(files.scheme)) if with_label and files.label else None
    return key_of(scans, files.channels, label)


def _meaning(scheme: Task | None) -> Any:
    """What decides how a label file is read. Colours and sequences play no part."""
    if scheme is None:
        return None
    meaning = [scheme.class_names, task_key(scheme), sorted(scheme.index_of_value.items()), scheme.any_value]
    known = SCHEMES.get(scheme.name)
    return scheme.name if known and scheme.with_sequences(()) == known else meaning
