"""Names for what a case's files hold, so that results follow the content and not the path."""

from collections.abc import Callable
from typing import Any

from omtseg import storage
from omtseg.config.schemes import SCHEMES, task_key
from omtseg.config.task import Task
from omtseg.data import images
from omtseg.data.clinical.dicom_volume import series_digest, series_version
from omtseg.data.find.files import CaseFiles, Series
from omtseg.data.opening import read_own_brain
from omtseg.errors import InputError
from omtseg.storage.keys import key_of


def content_key(files: CaseFiles, *, with_label: bool) -> str:
    """Names a case's content, wherever it lies and whatever it is called. It reads every file, on S3 too."""
    return _key(files, with_label, storage.digest, series_digest, with_brain=_uses_own_brain(files))


def etag_key(files: CaseFiles, *, with_label: bool) -> str | None:
    """Changes whenever `content_key` does, and needs no download. None for a case with no file on S3.

    It also changes when the same bytes are uploaded again, so it can show only that a case is unchanged.
    """
    paths = [*files.stored_paths, files.brain, files.label if with_label else None]
    if not any(path and storage.is_remote(path) for path in paths):
        return None
    return _key(
        files, with_label, lambda path: storage.etag(path) or storage.digest(path), series_version, with_brain=True
    )


def _uses_own_brain(files: CaseFiles) -> bool:
    """A mask beside stripped scans plays no part, and so must not rename their results."""
    if files.brain is None or files.series:
        return True
    try:
        return read_own_brain(files) is not None
    except storage.StorageError:
        raise
    except InputError:
        return True  # reading the case will name the fault


def _key(
    files: CaseFiles,
    with_label: bool,
    of_file: Callable[[str], str],
    of_series: Callable[[Series], str],
    *,
    with_brain: bool,
) -> str:
    def digest(path: str) -> str:
        if path in files.series:
            return of_series(files.series[path])
        return "+".join(map(of_file, images.stored_files(path)))  # a detached header's voxels are in a second file

    try:
        digests = {path: digest(path) for path in files.scan_paths}
        label = (digest(files.label), _meaning(files.scheme)) if with_label and files.label else None
        brain = [digest(files.brain)] if with_brain and files.brain else []
    except FileNotFoundError as error:
        raise InputError(f"{files.name}: {error.filename or error} is missing. Restore it.") from None
    return key_of({modality: digests[path] for modality, path in files.scans.items()}, files.channels, label, *brain)


def _meaning(scheme: Task | None) -> Any:
    """What decides how a label file is read. Colours and sequences play no part."""
    if scheme is None:
        return None
    meaning = [scheme.class_names, task_key(scheme), sorted(scheme.index_of_value.items()), scheme.any_value]
    known = SCHEMES.get(scheme.name)
    return scheme.name if known and scheme.with_sequences(()) == known else meaning
