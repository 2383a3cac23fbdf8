"""What a failed S3 request means: an outage to wait out, or a refusal with its remedy.

Messages quote the server's error code and never its text, which can echo the access key.
"""

import errno
import os
import re
from dataclasses import dataclass

from botocore import exceptions
from botocore.parsers import ResponseParserError

from omtseg.storage import CredentialsError, OutageError, StorageError

BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BROKEN_TRANSFERS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    ResponseParserError,
    ConnectionError,
    TimeoutError,
)
FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, *_BROKEN_TRANSFERS)
_BUSY_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
}
_EXPIRED_CODES = {
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
}
_CREDENTIAL_WORDS = ("AccessKey", "Credential", "Profile", "Signature", "Token")
_CHECK_CREDENTIALS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE"


@dataclass(frozen=True)
class Failure:
    code: str
    status: int  # of the HTTP answer, or 0 if none came
    transient: bool
    of_credentials: bool  # it was the request for credentials that failed, and not the one to S3

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = error.response.get("Error", {}).get("Code") or str(status)
            of_credentials = error.operation_name.startswith(("AssumeRole", "GetRoleCredentials"))
            return cls(code, status, code in _BUSY_CODES or status in BUSY_STATUSES, of_credentials)
        code = type(error).__name__
        if isinstance(error, exceptions.CredentialRetrievalError):
            answer = re.search(r"non 200 response \(?(\d+)", str(error))  # botocore keeps only this text
            status = int(answer[1]) if answer else 0
            refused = error.kwargs["provider"] == "custom-process" or status not in (0, *BUSY_STATUSES)
            return cls(code, status, transient=not refused, of_credentials=True)
        transient = isinstance(error, _BROKEN_TRANSFERS) and not isinstance(error, exceptions.SSLError)
        return cls(code, 0, transient, of_credentials=False)

    @property
    def expired(self) -> bool:
        return self.code in _EXPIRED_CODES

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)

    def refusal(self, path: str, *, signed: bool) -> Exception:
        code, start = self.code, f"Cannot use {path}:"
        if self.expired:
            return OutageError(
                f"The AWS credentials have expired ({code}). Renew them, as with `aws sso login` or a new "
                "AWS_SESSION_TOKEN, and run the command again."
            )
        if self.of_credentials:
            return OutageError(f"The request for AWS credentials was refused ({code}). Check the role, or AWS_PROFILE.")
        if any(word in code for word in _CREDENTIAL_WORDS):
            return CredentialsError(f"The AWS credentials are missing or were refused ({code}). {_CHECK_CREDENTIALS}.")
        if code == "RequestTimeTooSkewed":
            return CredentialsError(f"S3 refuses the credentials, as this machine's clock is wrong ({code}). Set it.")
        if self.denied and not signed:
            return CredentialsError(
                f"{start} it is not public, and no AWS credentials were found. {_CHECK_CREDENTIALS}."
            )
        if self.denied:
            return StorageError(f"{start} these AWS credentials have no access ({code}). Check the bucket's policy.")
        if code in ("NoSuchBucket", "InvalidBucketName", "ParamValidationError"):
            bucket = path.removeprefix("s3://").partition("/")[0]
            return StorageError(
                f"{start} there is no bucket '{bucket}'. Create it, or check its name and AWS_ENDPOINT_URL."
            )
        if self.status == 404 and code != "NoSuchUpload":
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if self.status == 507 or "Quota" in code:
            return StorageError(f"{start} the store is full ({code}). Free some space and run the command again.")
        return StorageError(f"{start} the request failed ({code}). Check the path, AWS_REGION and AWS_ENDPOINT_URL.")
