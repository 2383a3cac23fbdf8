"""The one way to files. Paths are strings, local or `s3://bucket/key`, and are never glob patterns.

A file appears whole or not at all. A missing file raises FileNotFoundError, and a refusal a StorageError.
"""

import errno
import hashlib
import heapq
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from omtseg.config.limits import MAX_JSON_BYTES, MAX_JSON_VALUES, MAX_YAML_BYTES
from omtseg.errors import InputError, OmtsegError

if TYPE_CHECKING:
    from omtseg.storage.s3 import Store

MAX_HELD_BYTES = 64 << 20  # of one file
_S3 = "s3://"
_UNFINISHED = ".omtseg-unfinished"
_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV)


class StorageError(InputError):
    """The disk or the object store refused a request."""


class OutageError(OmtsegError):
    """The object store stayed out of reach, or the credentials expired. No case is to blame for it."""


class CredentialsError(StorageError, OutageError):
    """The object store refuses the credentials themselves. As in an outage, every case would fail."""


class Held(NamedTuple):
    """What is known of a file on S3 without asking."""

    content: bytes | None = None
    etag: str | None = None


_held: ContextVar[dict[str, Held | None]] = ContextVar("held")


def is_remote(path: str) -> bool:
    return path.startswith(_S3)


def join(folder: str, *names: str) -> str:
    if is_remote(folder):
        return "/".join([folder.rstrip("/"), *(part.strip("/") for part in names if part)])
    return os.path.join(folder, *names)


def name(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def parent(path: str) -> str:
    """The folder that holds `path`. A bucket, like the root folder, is its own parent."""
    if is_remote(path):
        return _S3 + path.removeprefix(_S3).rstrip("/").rsplit("/", 1)[0]
    return os.path.dirname(path.rstrip("/") or path) or "."


def absolute(path: str) -> str:
    """A spelling that means the same in every process. Links are kept, as their names may be the cases' names."""
    if is_remote(path):
        if "@" in path.removeprefix(_S3).partition("/")[0]:
            raise StorageError("An s3:// path must not hold credentials. Put them in the AWS variables instead.")
        return _S3 + path.removeprefix(_S3).rstrip("/")
    if "://" in path:
        raise StorageError(f"{path.partition('://')[0]}:// addresses are not supported. Use a local or an s3:// path.")
    return os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    """Whether `path` is a file or a folder."""
    return _s3().exists(path) if is_remote(path) else os.path.exists(path)


def read_bytes(path: str, limit: int | None = None) -> bytes:
    """The file's content, or only its first `limit` bytes."""
    if is_remote(path):
        content = _recall(path).content
        return _s3().read(path, limit) if content is None else content[:limit]
    with _explained("read", path), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if limit is not None and stat.S_ISREG(status.st_mode):  # a pipe has no size
            limit = min(limit, status.st_size)
        return file.read(limit)


def write_bytes(path: str, data: bytes | bytearray | memoryview) -> None:
    """Replace the file in one step, making its folders first."""
    if is_remote(path):
        _s3().write(path, bytes(data))
        return
    with _staged(path, data) as unfinished:
        os.replace(unfinished, path)


def create_bytes(path: str, data: bytes) -> bool:
    """Write the file unless it exists, and say whether this call wrote it. Of several rivals, exactly one does.

    On a disk without hard links (exFAT, some network shares), the new file is empty for an instant.
    """
    if is_remote(path):
        return _s3().create(path, data)
    with _staged(path, data) as unfinished:
        try:
            os.link(unfinished, path)
        except FileExistsError:
            return os.stat(unfinished).st_nlink > 1  # NFS reports a link whose answer was lost as a clash
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            try:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
            except FileExistsError:
                return False
            os.replace(unfinished, path)
    return True


def read_yaml(path: str) -> dict[str, Any]:
    """A config file's keys and values."""
    from omtseg.config.layers import parse_yaml  # pydantic is slow to import

    return parse_yaml(read_bytes(path, MAX_YAML_BYTES + 1), path)


def read_json(path: str, *, limited: bool = True) -> Any:
    """Only files that omtseg writes, and that grow with the number of cases, are read without limits."""
    data = read_bytes(path, MAX_JSON_BYTES + 1 if limited else None)
    if limited and (len(data) > MAX_JSON_BYTES or sum(map(data.count, b",[{")) > MAX_JSON_VALUES):
        raise InputError(
            f"{path} is over the limit for JSON, which is {MAX_JSON_BYTES // 10**6} MB and {MAX_JSON_VALUES:,} values. "
            "Check that it is the right file."
        )
    try:
        return json.loads(data, object_pairs_hook=_without_clashes)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it or restore it from a copy.") from None


def _without_clashes(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise ValueError(f"the key {key[:80]!r} is written twice, with different values")
    return values


def write_json(path: str, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def list_files(folder: str) -> dict[str, int]:
    """Every file under `folder` with its size in bytes, sorted by path.

    Links are followed. A folder that several paths lead to is listed once, under the one with the fewest links.
    """
    return dict(sorted(_s3().walk(folder) if is_remote(folder) else _walk(folder)))


def remove(path: str) -> None:
    """Delete one file, if it is there."""
    if is_remote(path):
        _s3().remove(path)
        return
    with suppress(FileNotFoundError), _explained("remove", path):
        os.unlink(path)


def digest(path: str) -> str:
    """The SHA-256 of the file's content, in hexadecimal, wherever it is stored. On S3 it costs a download."""
    if is_remote(path):
        content = _recall(path).content
        return _s3().sha256(path) if content is None else hashlib.sha256(content).hexdigest()
    with _explained("read", path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def etag(path: str) -> str | None:
    """S3's tag for this upload of the file, or None on a disk. The same content can get another tag."""
    return (_recall(path).etag or _s3().etag(path)) if is_remote(path) else None


def etags(paths: Iterable[str]) -> dict[str, str | None]:
    """The ETags of those paths that are on S3, up to 1,000 in a request. A missing file has None.

    Paths whose listing is refused are left out, since they may still be readable one by one.
    """
    listed: dict[str, str | None] = {}
    if remote := list(filter(is_remote, paths)):
        try:
            listed.update(_s3().etags(remote))
        except OutageError:
            raise
        except (StorageError, FileNotFoundError):
            pass
    return listed


def usual_etag(content: bytes) -> str:
    """The tag that S3 gives this content, unless it goes in parts or is encrypted under KMS."""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


@contextmanager
def holding(paths: Iterable[str] = (), known: Mapping[str, Held] | None = None) -> Iterator[None]:
    """Within the block, one download of each of `paths` serves `read_bytes`, `digest` and `etag`.

    They then also agree with each other, and see no later write. What is `known` is not asked for at all. Files on a
    disk are read as ever, and so is the content of those above MAX_HELD_BYTES.
    """
    token = _held.set({**dict.fromkeys(paths), **(known or {})})
    try:
        yield
    finally:
        _held.reset(token)


def _recall(path: str) -> Held:
    files = _held.get({})
    if path not in files:
        return Held()
    held = files[path] = files[path] or Held(*_s3().download(path, MAX_HELD_BYTES))
    return held


def free_bytes(folder: str) -> int | None:
    """The room on the disk that holds, or would hold, `folder`. None on S3."""
    if is_remote(folder):
        return None
    folder = absolute(folder)
    while not os.path.exists(folder):
        folder = parent(folder)
    return shutil.disk_usage(folder).free


class _Route(NamedTuple):
    """A way to a folder. The least is preferred."""

    hidden: bool  # cases in hidden folders are passed over, so a link to one must count
    links: int
    path: str
    real_path: str


def _walk(folder: str) -> Iterator[tuple[str, int]]:
    routes = [_Route(hidden=False, links=0, path=folder, real_path=os.path.realpath(folder))]
    visited: set[str] = set()
    while routes:
        route = heapq.heappop(routes)
        if route.real_path in visited:
            continue
        visited.add(route.real_path)
        for entry in _entries(route.path):
            if os.path.isdir(entry):
                linked = entry.is_symlink()
                real_path = os.path.realpath(entry) if linked else os.path.join(route.real_path, entry.name)
                hidden = route.hidden or entry.name.startswith(".")
                heapq.heappush(routes, _Route(hidden, route.links + linked, entry.path, real_path))
            elif os.path.isfile(entry):
                with suppress(FileNotFoundError):  # another process may remove it meanwhile
                    yield entry.path, entry.stat().st_size
            elif entry.is_symlink():
                yield entry.path, 0  # a broken link: listed, so that its case fails by name


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with _explained("list", folder):
        try:
            entries = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
    return [entry for entry in entries if not entry.name.endswith(_UNFINISHED) and entry.name != "lost+found"]


@contextmanager
def _staged(path: str, data: bytes | bytearray | memoryview) -> Iterator[str]:
    """A hidden file beside `path` that holds `data` for the length of the block."""
    unfinished = join(parent(path), f".{uuid.uuid4().hex}{_UNFINISHED}")
    with _explained("write", path):
        os.makedirs(parent(path), exist_ok=True)
        try:
            with open(unfinished, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the final name on an empty file
            yield unfinished
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space and run the command again." if full else "Check the path and its permissions."
        raise StorageError(f"Cannot {action} {path}: {error.strerror or error}. {remedy}") from error


def _s3() -> "Store":
    from omtseg.storage.s3 import connect  # botocore takes a fifth of a second to import

    return connect()
