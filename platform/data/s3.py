"""S3 behind `storage`: paged listings, patience with outages, and errors that say what to change.

Credentials, region and endpoint come from the usual AWS variables, files and roles.
"""

import errno
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import aiohttp
import s3fs
from botocore import exceptions

from omtseg.data.storage import OutageError, StorageError

PATIENCE_S = 60.0
PAGE_SIZE = 1000

_Result = TypeVar("_Result")
_UNREACHABLE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
    s3fs.core.FSTimeoutError,
    ConnectionError,
    TimeoutError,
)
_BUSY = {"SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "OperationAborted", "IncompleteBody"}


class Store:
    def __init__(self) -> None:
        self._fs = s3fs.S3FileSystem(
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={"retries": {"total_max_attempts": 1}},
        )
        self._fs.retries = 1  # `_patiently` does the retrying, against a clock

    def read(self, path: str, limit: int | None) -> bytes:
        span = {} if limit is None else {"start": 0, "end": limit}
        return _patiently(path, lambda: bytes(self._fs.cat_file(path, **span)), if_empty=b"")

    def write(self, path: str, data: bytes) -> None:
        _patiently(path, lambda: self._fs.pipe_file(path, data))

    def etag(self, path: str) -> str:
        bucket, key = _split(path)
        try:
            return str(self._call(path, "head_object", Bucket=bucket, Key=key)["ETag"]).strip('"')
        except FileNotFoundError:
            self.exists(path)  # raises if it is the bucket that is missing
            raise

    def exists(self, path: str) -> bool:
        # Listings, unlike HEAD requests, tell a missing key from a missing bucket. A key sorts before its extensions.
        bucket, key = _split(path.rstrip("/"))
        first = self._call(path, "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents")
        if not key or (first and first[0]["Key"] == key):
            return True
        return bool(
            first and self._call(path, "list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents")
        )

    def walk(self, folder: str) -> Iterator[tuple[str, int]]:
        bucket, prefix = _split(folder.rstrip("/") + "/")
        resume: dict[str, str] = {}
        while True:
            page = self._call(folder, "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=PAGE_SIZE, **resume)
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # consoles mark folders with empty objects
                    yield f"s3://{bucket}/{item['Key']}", item["Size"]
            if not page.get("IsTruncated"):
                return
            resume = {"ContinuationToken": page["NextContinuationToken"]}

    def remove(self, path: str) -> None:
        bucket, key = _split(path)
        self._call(path, "delete_object", Bucket=bucket, Key=key)

    def _call(self, path: str, method: str, **arguments: Any) -> Any:
        return _patiently(path, lambda: self._fs.call_s3(method, **arguments))


def connect() -> Store:
    """This process's client, made afresh after a fork or a change to the AWS variables."""
    return _connect(os.getpid(), tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _connect(*_identity: object) -> Store:
    return Store()


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key


def _patiently(path: str, request: Callable[[], _Result], if_empty: _Result | None = None) -> _Result:
    """Repeat `request` through an outage of up to PATIENCE_S. Refusals are final at once.

    Messages quote the server's error code and never its text, which can echo the access key.
    """
    deadline = None
    pauses_s = itertools.chain((0.1, 0.3, 1.0), itertools.repeat(2.0))
    while True:
        try:
            return request()
        except (OSError, ValueError, aiohttp.ClientError, exceptions.BotoCoreError, exceptions.ClientError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
            answer = cause.response if isinstance(cause, exceptions.ClientError) else {}
            code = answer.get("Error", {}).get("Code") or type(cause).__name__
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "InvalidRange" and if_empty is not None:
                return if_empty
            unreachable = isinstance(cause, _UNREACHABLE) and not isinstance(cause, exceptions.SSLError)
            if not (unreachable or code in _BUSY or status in (429, 500, 502, 503, 504)):
                raise _refusal(path, code, status) from None
            deadline = deadline or time.monotonic() + PATIENCE_S
            if time.monotonic() > deadline:
                raise OutageError(
                    f"Cannot reach {path}: S3 has been unavailable for {PATIENCE_S:.0f} s ({code}). "
                    "Check the network and AWS_ENDPOINT_URL, then run the command again."
                ) from None
        time.sleep(next(pauses_s))


def _refusal(path: str, code: str, status: int) -> Exception:
    if code in ("NoSuchBucket", "InvalidBucketName", "ParamValidationError"):
        remedy = f"there is no bucket '{_split(path)[0]}'. Create it, or check its name and AWS_ENDPOINT_URL"
    elif status == 404 or code == "FileNotFoundError":
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    elif status in (401, 403) or any(word in code for word in ("Credential", "Token", "Profile")):
        remedy = (
            f"the AWS credentials are missing or were refused ({code}). "
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the bucket's policy"
        )
    elif status == 507 or "Quota" in code:
        remedy = f"the store is full ({code}). Free some space and run the command again"
    else:
        remedy = f"the request failed ({code}). Check the path, AWS_REGION and AWS_ENDPOINT_URL"
    return StorageError(f"Cannot use {path}: {remedy}.")
