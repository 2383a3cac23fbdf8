"""A DICOM series as a volume in memory, and names for its content."""

import hashlib
import os
import subprocess
import tempfile
from dataclasses import replace

from omtseg import storage
from omtseg.data.extra import require_clinical
from omtseg.data.find.dicom import sources
from omtseg.data.find.files import Series
from omtseg.data.images import nifti
from omtseg.errors import InputError
from omtseg.storage.keys import key_of

MAX_SERIES_BYTES = 4 << 30
_TIMEOUT_S = 600
# No defaults from the user's home, no sidecar, no compression, DICOM's own scaling, and always one volume.
_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-p", "n", "-m", "y", "-f", "volume")


def read_series(series: Series) -> nifti.Nifti:
    """The volume that dcm2niix makes of the series, with no text in its header."""
    require_clinical("dcm2niix", "Reading DICOM")
    import dcm2niix  # type: ignore[import-untyped]

    try:
        with tempfile.TemporaryDirectory(prefix="omtseg-") as folder:
            _gather(series, folder)
            # Its output may name the patient.
            command = [dcm2niix.bin, *_OPTIONS, "-o", folder, folder]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=False)
            # It adds a resampled copy if the slices are the least bit uneven.
            made = [name for name in os.listdir(folder) if name.endswith(".nii") and "_Eq_" not in name]
            volume = nifti.read(os.path.join(folder, made[0])) if len(made) == 1 else None
    except storage.OutageError:
        raise
    except (InputError, OSError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", None) or (error if isinstance(error, InputError) else "it takes too long")
        raise InputError(f"{series.name} cannot be read: {cause}") from None
    if volume is None or sorted(volume.stored.shape) != sorted((*series.shape, 1)):
        raise InputError(
            f"{series.name} cannot be read: the pixels of its {series.shape[2]} slices are cut short, damaged, or "
            "compressed in a way that dcm2niix does not know. Export the series again, without compression."
        )
    for text in ("descrip", "aux_file", "db_name", "intent_name"):  # it copies times and comments to these
        volume.header[text] = b""
    return replace(volume, path=series.name, extensions=b"")


def series_digest(series: Series) -> str:
    """Names the content of the series' files, whatever they are called, and whether or not they are in a zip."""
    try:
        with sources.opened(series.archive) as source:
            return key_of(list(source.each(lambda file: hashlib.sha256(source.read(file)).hexdigest(), series.files)))
    except storage.OutageError:
        raise
    except InputError as error:
        raise InputError(f"{series.name} cannot be read: {error}") from None


def series_version(series: Series) -> str:
    """Changes whenever `series_digest` does, and needs no download where S3 can be listed."""
    etags = storage.etags(series.stored_paths)
    if not all(map(etags.get, series.stored_paths)):
        return series_digest(series)
    return key_of([etags[path] for path in series.stored_paths], series.files if series.archive else None)


def _gather(series: Series, folder: str) -> None:
    """Put the series' files in `folder`, under numbers. Those on a disk are linked to, and not copied."""
    targets = (os.path.join(folder, f"{number}.dcm") for number in range(len(series.files)))
    if series.archive is None and not storage.is_remote(series.files[0]):
        for file, target in zip(series.files, targets, strict=True):
            os.symlink(file, target)
        return
    with sources.opened(series.archive) as source:
        members, wanted = source.archive.infolist() if source.archive else [], set(series.files)
        if sum(member.file_size for member in members if member.filename in wanted) > MAX_SERIES_BYTES:
            raise InputError(f"it unpacks to over {MAX_SERIES_BYTES >> 30} GB, the limit for a series.")
        for content, target in zip(source.each(source.read, series.files), targets, strict=True):
            with open(target, "wb") as copy:
                copy.write(content)
