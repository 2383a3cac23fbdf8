"""This process's S3 client, with the usual AWS credentials, region and endpoint, and its patience with outages."""

import itertools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.utils import parse_timestamp

from omtseg.storage import OutageError, StorageError
from omtseg.storage.s3_errors import BUSY_STATUSES, FAILURES, Failure

PATIENCE_S = 60.0
SILENCE_S = 15.0  # after which a request has failed
LAST_SILENCE_S = 2.0  # the same, once patience has run out
OUTAGE_GAP_S = 20.0  # a failure that comes this long after the last one begins a new outage

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")


class _Connection:
    """Without credentials its requests are unsigned, which is how a public bucket is read."""

    def __init__(self, silence_s: float) -> None:
        config = Config(
            retries={"total_max_attempts": 1},  # `Client.request` does the retrying, against a clock
            connect_timeout=min(silence_s, 5.0),
            read_timeout=silence_s,
            max_pool_connections=32,
        )
        session = botocore.session.Session()
        session.set_default_client_config(config)
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)
        if region := os.environ.get("AWS_REGION"):  # botocore itself reads only AWS_DEFAULT_REGION
            session.set_config_variable("region", region)
        self.role_service_busy = False
        self._watch_role_service(session)
        self.signed = session.get_credentials() is not None
        try:
            unsigned = Config(signature_version=botocore.UNSIGNED)
            self.s3 = session.create_client("s3", config=None if self.signed else unsigned)
        except ValueError:
            raise StorageError(
                "Cannot use S3: AWS_ENDPOINT_URL or AWS_REGION is malformed. They look like "
                "https://s3.example.org:9000 and eu-west-1."
            ) from None

    def _watch_role_service(self, session: Any) -> None:
        """botocore reports a busy EC2 metadata service as no credentials at all."""
        http = session.get_component("credential_provider").get_provider("iam-role")._role_fetcher._session
        send = http.send

        def watched(request: Any) -> Any:
            answer = send(request)
            self.role_service_busy |= answer.status_code in BUSY_STATUSES
            return answer

        http.send = watched


class Client:
    """All requests share one outage, so that a command's last writes do not each wait for it afresh."""

    def __init__(self) -> None:
        self._connections: dict[float, _Connection] = {}
        self._lock = threading.Lock()
        self._first_failure_s = self._last_failure_s = -math.inf

    def request[Result](self, path: str, send: Callable[[Any], Result]) -> Result:
        """Repeat `send(botocore client)` through an outage of up to PATIENCE_S. Refusals are final at once."""
        pauses_s = itertools.chain((0.1, 0.3, 1.0), itertools.repeat(2.0))
        deadline_s = -math.inf if _ending_on_outage() else math.inf
        renewed = False
        while True:
            started_s, connection = time.monotonic(), None
            patient = started_s < min(deadline_s, self._outage_start_s(started_s) + PATIENCE_S)
            try:
                connection = self._connection(SILENCE_S if patient else LAST_SILENCE_S)
                result = send(connection.s3)
            except FAILURES as error:
                failure = Failure.of(error)
            except RuntimeError as error:
                if "still expired" not in str(error):  # botocore has no class for it
                    raise
                failure = Failure("ExpiredToken", 0, transient=False, of_credentials=True)
            else:
                self._last_failure_s = -math.inf
                return result

            signed = connection is None or connection.signed
            if failure.expired or (failure.denied and not signed):
                self._connections.clear()  # the next request looks for credentials again
                if failure.expired and not renewed:
                    renewed = True
                    continue
                if connection and connection.role_service_busy and not signed:
                    failure = Failure("EC2 metadata", 0, transient=True, of_credentials=True)
            if not failure.transient:
                self._last_failure_s = -math.inf
                raise failure.refusal(path, signed=signed)
            now_s = time.monotonic()
            self._first_failure_s = self._outage_start_s(max(started_s, now_s - SILENCE_S))
            self._last_failure_s = now_s
            deadline_s = min(deadline_s, self._first_failure_s + PATIENCE_S)
            if now_s >= deadline_s:
                service = "the service that gives AWS credentials" if failure.of_credentials else "S3"
                raise OutageError(
                    f"Cannot reach {path}: {service} has been unavailable for {PATIENCE_S:.0f} s ({failure.code}). "
                    "Check the network and AWS_ENDPOINT_URL, then run the command again."
                )
            time.sleep(min(next(pauses_s), deadline_s - now_s))

    def _outage_start_s(self, now_s: float) -> float:
        return self._first_failure_s if now_s - self._last_failure_s < OUTAGE_GAP_S else now_s

    def _connection(self, silence_s: float) -> _Connection:
        with self._lock:
            connection = self._connections.get(silence_s) or _Connection(silence_s)
            self._connections[silence_s] = connection
            return connection


def _timestamp(value: Any) -> Any:
    """A listing has an ISO date for each file, on which botocore's general parser would spend much of the time."""
    return datetime.fromisoformat(value) if _ISO_DATE.fullmatch(str(value)) else parse_timestamp(value)


def _ending_on_outage() -> bool:
    """Whether the caller is tidying up after an outage, which another process may have waited out."""
    error = sys.exception()
    while error and not isinstance(error, OutageError):
        error = error.__context__
    return error is not None
