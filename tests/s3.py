"""A real MinIO on loopback. A test module imports both fixtures: `from tests.s3 import s3_bucket, s3_server`."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress

import pytest


class S3Server:
    """`stop()` is an outage: `start()` brings the server back on the same port, with the same objects."""

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._process = None

    def start(self):
        settings = {
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "HOME": str(self.folder),
        }
        command = [shutil.which("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "objects"]
        self._process = subprocess.Popen(command, cwd=self.folder, env=os.environ | settings, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 120
        while not self._ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError("MinIO did not start")
            time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def make_bucket(self):
        """A new, empty bucket, as `s3://name`."""
        name = f"test-{secrets.token_hex(4)}"
        with closing(self._client()) as client:
            client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def make_public(self, bucket):
        name = bucket.removeprefix("s3://")
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        with closing(self._client()) as client:
            client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))

    def _client(self):
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            region_name=self.environment["AWS_REGION"],
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
        )

    def _ready(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH: install minio-server from conda-forge")
    server = S3Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3_bucket(s3_server, monkeypatch):
    """A new bucket's `s3://` address. For this test, the AWS variables point at MinIO and at nothing else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.make_bucket()
