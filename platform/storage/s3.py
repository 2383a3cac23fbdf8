"""S3 behind `storage`: each of its operations as requests that are safe to repeat."""

import bisect
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from botocore.exceptions import ClientError

from omtseg.errors import OmtsegError
from omtseg.storage import StorageError
from omtseg.storage.s3_client import Client

PAGE_SIZE = 1000
PART_BYTES = 50 << 20  # a file of two parts or more is sent in parts
PARTS_AT_ONCE = 4


class Store:
    def __init__(self) -> None:
        self._client = Client()

    def read(self, path: str, limit: int | None) -> bytes:
        span = {} if limit is None else {"Range": f"bytes=0-{max(limit, 1) - 1}"}

        def get(s3: Any) -> bytes:
            try:
                body = s3.get_object(**_address(path), **span)["Body"]
            except ClientError as error:
                if _status(error) == 416:  # an empty file has no range
                    return b""
                raise
            with closing(body):
                return bytes(body.read()[:limit])

        return self._client.request(path, get)

    def download(self, path: str, max_bytes: int) -> tuple[bytes | None, str]:
        """The content, unless there is more than `max_bytes` of it, and its ETag."""

        def get(s3: Any) -> tuple[bytes | None, str]:
            answer = s3.get_object(**_address(path))
            with closing(answer["Body"]) as body:
                fits = answer.get("ContentLength", max_bytes + 1) <= max_bytes
                return bytes(body.read()) if fits else None, str(answer["ETag"]).strip('"')

        return self._client.request(path, get)

    def sha256(self, path: str) -> str:
        def get(s3: Any) -> str:
            hasher = hashlib.sha256()
            with closing(s3.get_object(**_address(path))["Body"]) as body:
                for chunk in body.iter_chunks(1 << 20):
                    hasher.update(chunk)
            return hasher.hexdigest()

        return self._client.request(path, get)

    def write(self, path: str, data: bytes) -> None:
        if len(data) < 2 * PART_BYTES:
            self._call(path, "put_object", **_address(path), Body=data)
        else:
            self._write_in_parts(path, data)

    def _write_in_parts(self, path: str, data: bytes) -> None:
        """Each part is repeated on its own."""
        started = self._call(path, "create_multipart_upload", **_address(path))
        upload = _address(path) | {"UploadId": started["UploadId"]}

        def send(number: int, start: int) -> dict[str, Any]:
            answer = self._call(path, "upload_part", **upload, PartNumber=number, Body=data[start : start + PART_BYTES])
            return {"PartNumber": number, "ETag": answer["ETag"]}

        starts = range(0, len(data), PART_BYTES)
        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE) as threads:
                parts = list(threads.map(send, range(1, len(starts) + 1), starts))
            self._call(path, "complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
        except BaseException as error:
            with suppress(OmtsegError, FileNotFoundError):
                self._call(path, "abort_multipart_upload", **upload)  # or its parts would be stored and billed
            # An upload that was completed, but whose answer was lost, is unknown when it is completed again.
            if not (isinstance(error, StorageError) and "NoSuchUpload" in str(error) and self._holds(path, data)):
                raise

    def create(self, path: str, data: bytes) -> bool:
        attempts = 0

        def put(s3: Any) -> bool:
            nonlocal attempts
            attempts += 1
            try:
                s3.put_object(**_address(path), Body=data, IfNoneMatch="*")
            except ClientError as error:
                if _status(error) == 412:
                    return False
                raise
            return True

        # An earlier attempt may have written the file and lost only its answer.
        return self._client.request(path, put) or (attempts > 1 and self._holds(path, data))

    def _holds(self, path: str, data: bytes) -> bool:
        return self.exists(path) and self.sha256(path) == hashlib.sha256(data).hexdigest()

    def etag(self, path: str) -> str:
        def head(s3: Any) -> str:
            try:
                answer = s3.head_object(**_address(path))
            except ClientError:  # the answer to HEAD has no body, so only GET tells the cause
                answer = s3.get_object(**_address(path))
                answer["Body"].close()
            return str(answer["ETag"]).strip('"')

        return self._client.request(path, head)

    def etags(self, paths: Iterable[str]) -> Iterator[tuple[str, str | None]]:
        keys_by_bucket: dict[str, list[str]] = {}
        for bucket, key in map(_split, paths):
            keys_by_bucket.setdefault(bucket, []).append(key)
        for bucket, keys in keys_by_bucket.items():
            for key, etag in self._listed_etags(bucket, sorted(keys)):
                yield f"s3://{bucket}/{key}", etag

    def _listed_etags(self, bucket: str, keys: list[str]) -> Iterator[tuple[str, str | None]]:
        """Each page starts just before the next of the sorted `keys`, which passes over the bucket's other files."""
        prefix = os.path.commonprefix(keys)  # noqa: RUF071 (a prefix on S3 need not be a folder)
        done, last = 0, ""
        while done < len(keys):
            after = max(last, keys[done][:-1])
            start = {"StartAfter": after} if after > prefix else {}
            place = f"s3://{bucket}/{prefix}"
            page = self._call(place, "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=PAGE_SIZE, **start)
            listed = {item["Key"]: item["ETag"].strip('"') for item in page.get("Contents", [])}
            end = len(keys)
            if page.get("IsTruncated"):
                if (furthest := max(listed, default="")) <= last:
                    return  # the store does not move on, so the rest stay unknown
                last, end = furthest, bisect.bisect_right(keys, furthest, lo=done)
            yield from ((key, listed.get(key)) for key in keys[done:end])
            done = end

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
        self._call(path, "delete_object", **_address(path))

    def _call(self, path: str, method: str, **arguments: Any) -> Any:
        return self._client.request(path, lambda s3: getattr(s3, method)(**arguments))


def connect() -> Store:
    """This process's client, made afresh after a fork or a change to the AWS variables."""
    return _connect(os.getpid(), tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _connect(*_identity: object) -> Store:
    return Store()


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key


def _address(path: str) -> dict[str, str]:
    bucket, key = _split(path)
    if not key:
        raise StorageError(f"{path} is a bucket, and not a file. Give the file's whole path.")
    return {"Bucket": bucket, "Key": key}


def _status(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
