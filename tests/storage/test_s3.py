"""S3 and the services that give credentials, as they fail. A loopback relay in front of MinIO plays each fault."""

import http.client
import json
import os
import random
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omtseg import storage
from omtseg.errors import InputError
from omtseg.storage import s3, s3_client
from tests.s3 import s3_bucket, s3_server  # noqa: F401

BUSY = 503, b"<Error><Code>ServiceUnavailable</Code></Error>"
EXPIRED = 400, b"<Error><Code>ExpiredToken</Code></Error>"


class Relay(ThreadingHTTPServer):
    """`answer(request)` gives a status and a body. By default they are MinIO's."""

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), Request)
        self.minio, self.url = minio, f"http://127.0.0.1:{self.server_port}"
        self.answer = Request.forward
        self.requests = []

    def fail(self, times, marker="", *, after_doing_it=False):
        """Be busy for the next requests whose method and path hold `marker`."""
        left, otherwise = [BUSY] * times, self.answer

        def answer(request):
            if not (left and marker in f"{request.command} {request.path}"):
                return otherwise(request)
            if after_doing_it:
                otherwise(request)
            return left.pop()

        self.answer = answer
        return left

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        self.body, self.answer_headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        self.server.requests.append(self)
        status, body = self.server.answer(self)
        self.send_response(status)
        for name, value in (self.answer_headers | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.minio.port)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            self.answer_headers = {"ETag": answer.getheader("ETag", "")}
            return answer.status, answer.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(s3_bucket):  # noqa: F811
    storage.write_bytes(f"{s3_bucket}/file", b"content")
    return s3_bucket


@pytest.fixture
def relay(bucket, s3_server, monkeypatch, tmp_path):  # noqa: F811
    with Relay(s3_server) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", relay.url)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def keys(relay, monkeypatch):
    """MinIO's keys, taken out of the environment."""
    taken = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return taken


def test_only_the_part_that_failed_is_sent_again(relay, bucket, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    data = random.Random(0).randbytes(11 << 20)
    relay.fail(2, "partNumber=2")
    storage.write_bytes(f"{bucket}/large", data)
    parts = [request.path.partition("partNumber=")[2][0] for request in relay.requests if request.command == "PUT"]
    assert sorted(parts) == ["1", "2", "2", "2", "3"]
    assert storage.read_bytes(f"{bucket}/large") == data


def test_a_write_whose_answer_was_lost_still_counts(relay, bucket, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    unplayed = relay.fail(1, f"POST /{storage.name(bucket)}/large?uploadId", after_doing_it=True)
    storage.write_bytes(f"{bucket}/large", bytes(10 << 20))
    assert not unplayed and storage.list_files(bucket)[f"{bucket}/large"] == 10 << 20
    relay.fail(1, "PUT", after_doing_it=True)
    assert storage.create_bytes(f"{bucket}/lock", b"mine")
    relay.fail(1, "PUT", after_doing_it=True)
    assert not storage.create_bytes(f"{bucket}/lock", b"a rival's")


@pytest.mark.parametrize("service", ["container", "EC2"])
def test_a_busy_credentials_service_is_waited_for_and_no_case_is_blamed(relay, bucket, keys, monkeypatch, service):
    role = {"AccessKeyId": keys[0], "SecretAccessKey": keys[1], "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
    if service == "container":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{relay.url}/latest/role")
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    else:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # its address is the relay's

    def answer(request):
        if not request.path.startswith("/latest/"):
            return request.forward()
        return 200, json.dumps(role).encode() if request.path.endswith("/role") else b"role"

    relay.answer = answer
    unplayed = relay.fail(10_000, "/latest/")
    with monkeypatch.context() as patch, pytest.raises(storage.OutageError, match="gives AWS credentials") as caught:
        patch.setattr(s3_client, "PATIENCE_S", 0.2)
        storage.read_bytes(f"{bucket}/file")
    assert not isinstance(caught.value, InputError)
    del unplayed[4:]
    assert storage.read_bytes(f"{bucket}/file") == b"content" and not unplayed


@pytest.mark.parametrize("operation", [storage.read_bytes, storage.etag, storage.digest, storage.list_files])
def test_an_expired_token_is_named_and_is_no_fault_of_the_path(relay, bucket, operation):
    relay.answer = lambda request: EXPIRED
    with pytest.raises(storage.OutageError, match="credentials have expired") as caught:
        operation(f"{bucket}/file")
    assert not isinstance(caught.value, InputError) and bucket not in str(caught.value)


def test_credentials_that_were_renewed_in_their_file_are_taken_up(relay, bucket, keys, tmp_path):
    text = f"[default]\naws_access_key_id={keys[0]}\naws_secret_access_key={keys[1]}\n"
    (tmp_path / "credentials").write_text(f"{text}aws_session_token=old")

    def answer(request):
        (tmp_path / "credentials").write_text(text)
        return EXPIRED if "X-Amz-Security-Token" in request.headers else request.forward()

    relay.answer = answer
    assert storage.read_bytes(f"{bucket}/file") == b"content" and len(relay.requests) == 2


def test_aws_region_comes_before_the_default_region(relay, bucket, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-2")
    relay.answer = lambda request: (200, request.headers["Authorization"].encode())
    assert b"/eu-west-2/s3/" in storage.read_bytes(f"{bucket}/file")


def test_a_public_bucket_needs_no_credentials_and_a_private_one_says_so(relay, bucket, keys):
    with pytest.raises(storage.StorageError, match="no AWS credentials were found"):
        storage.list_files(bucket)
    relay.minio.make_public(bucket)
    assert storage.list_files(bucket) == {f"{bucket}/file": 7}
    assert storage.read_bytes(f"{bucket}/file") == b"content"


def test_all_requests_share_one_wait(relay, bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "PATIENCE_S", 3.0)
    relay.answer = lambda request: BUSY
    started, attempts = time.monotonic(), []
    for _ in range(3):
        with pytest.raises(storage.OutageError):
            storage.write_bytes(f"{bucket}/status", b"")
        attempts.append(len(relay.requests) - sum(attempts))
    assert time.monotonic() - started >= 3.0 and attempts[0] > 1 and attempts[1:] == [1, 1]

    relay.answer = Request.forward
    storage.write_bytes(f"{bucket}/status", b"")
    unplayed = relay.fail(1)
    assert storage.read_bytes(f"{bucket}/file") == b"content" and not unplayed  # the next outage is a new one


def test_an_outage_that_a_worker_waited_out_is_not_waited_for_again(relay, bucket):
    relay.fail(2)
    with pytest.raises(storage.OutageError):
        try:
            raise storage.OutageError("from a worker")
        finally:
            storage.write_bytes(f"{bucket}/status", b"")
    assert len(relay.requests) == 1
