"""The bytes of DICOM files: on a disk, on S3, or in a zip on either."""

import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from omtseg import storage
from omtseg.data.images.nifti import COPY_AGAIN
from omtseg.errors import InputError

MAX_FILE_BYTES = 2 << 30
MAX_REMOTE_ZIP_BYTES = 2 << 30  # it is held in memory
_S3_THREADS = 16
_READ_AHEAD = 256


@dataclass(frozen=True)
class Source:
    """Files by their paths, or by their names in `archive`."""

    archive: zipfile.ZipFile | None = None

    def read(self, file: str, limit: int = MAX_FILE_BYTES) -> bytes:
        """The file's first `limit` bytes. The InputError for a file that cannot be read does not name it."""
        with _unnamed("a DICOM file"):
            if self.archive is None:
                return storage.read_bytes(file, limit)
            with self.archive.open(file) as member:
                return member.read(limit)

    def each[Result](self, function: Callable[[str], Result], files: Iterable[str]) -> Iterator[Result]:
        """`function` of each file, in order. On S3, where it mostly waits, many run at once."""
        for batch in itertools.batched(files, _READ_AHEAD):
            if self.archive is None and storage.is_remote(batch[0]):
                with ThreadPoolExecutor(_S3_THREADS) as threads:
                    yield from threads.map(function, batch)
            else:
                yield from map(function, batch)


def is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def is_archive(path: str) -> bool:
    return bool(re.search(r"\.(zip|tar|tgz|tar\.\w+|7z|rar|iso)\Z", path, re.IGNORECASE))


@contextmanager
def opened(archive: str | None) -> Iterator[Source]:
    """The files in the zip `archive`, or with None those that are in no zip."""
    if archive is None:
        yield Source()
        return
    with _unnamed("the zip"):
        remote = storage.is_remote(archive)
        content = _download(archive, storage.etag(archive)) if remote else b""
    if len(content) > MAX_REMOTE_ZIP_BYTES:
        raise InputError(f"the zip is over {MAX_REMOTE_ZIP_BYTES >> 30} GB, the limit for one on S3. Unpack it.")
    with _unnamed("the zip"):
        file = zipfile.ZipFile(io.BytesIO(content) if remote else archive)
    with file:
        if any(member.flag_bits & 1 for member in file.infolist()):
            raise InputError("the zip has a password. Unpack it first.")
        yield Source(file)


@lru_cache(maxsize=1)
def _download(archive: str, etag: str | None) -> bytes:
    """One download serves all of a study's series. A new upload has a new `etag`."""
    return storage.read_bytes(archive, MAX_REMOTE_ZIP_BYTES + 1)


@contextmanager
def _unnamed(what: str) -> Iterator[None]:
    try:
        yield
    except storage.OutageError:
        raise
    except (FileNotFoundError, KeyError):
        raise InputError(f"{what} has been moved or removed, or is a broken link. Restore it.") from None
    except (storage.StorageError, OSError):
        raise InputError(f"{what} cannot be opened. Check its permissions.") from None
    except NotImplementedError:
        raise InputError("the zip is packed by a method that Python cannot read. Unpack it first.") from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError):
        raise InputError(f"{what} is damaged or incomplete. {COPY_AGAIN}") from None
