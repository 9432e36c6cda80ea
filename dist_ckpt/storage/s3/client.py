"""A botocore client, made from the options that s3fs takes.

s3fs's own client does all hashing and copying on one event loop, and cannot stream a request from
a list of buffers.
"""

from __future__ import annotations

import base64
import hashlib
import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, cast

import botocore.session
from botocore import UNSIGNED, exceptions, handlers, loaders
from botocore.config import Config
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from ...errors import CheckpointingException
from ...runtime import runtime
from ..remote import PASSING_STATUSES, Failure
from ..store import Bytes, Checksum
from .parts import Body

Reply = dict[str, Any]

_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "username": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "password": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_OPTIONS = {
    *_CLIENT_ARGUMENTS,
    *("anon", "profile", "client_kwargs", "config_kwargs"),
    *("s3_additional_kwargs", "requester_pays", "max_concurrency"),
}
# They tune caches and file objects that this store does not have.
_IGNORED_OPTIONS = {
    *("default_block_size", "default_fill_cache", "default_cache_type", "fixed_upload_size"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("cache_regions", "version_aware", "local_expiry_check"),
}
_CONFIG = {
    "connect_timeout": 5,
    "read_timeout": 30,
    "max_pool_connections": 256,
    # Not every server knows the newer checksums, so `Bucket` chooses each body's.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},  # The signature covers that checksum.
}
_PASSING_CODES = {
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    "XAmzContentChecksumMismatch",  # MinIO's name for BadDigest, if the checksum is no MD5.
    *("InternalError", "OperationAborted", "ConditionalRequestConflict"),
    *("RequestTimeoutException", "PriorRequestNotComplete", "IDPCommunicationError"),
    # Throttling, which often has the status 400 or 403. It may be that of KMS or STS.
    *("SlowDown", "Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled"),
    *("RequestThrottledException", "TooManyRequestsException", "RequestLimitExceeded"),
    *("BandwidthLimitExceeded", "LimitExceededException", "TransactionInProgressException"),
    *("ProvisionedThroughputExceededException", "EC2ThrottledException", "KMS.ThrottlingException"),
}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_PASSING_ERRORS = (
    *(exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError),
    *(exceptions.HTTPClientError, exceptions.IncompleteReadError),
    *(ResponseParserError, HTTPError, ConnectionError, TimeoutError),
)
_STILL_EXPIRED = "refreshed credentials are still expired"  # botocore raises a bare RuntimeError.
# Calls in quick succession share connections, and later ones see renewed credential files.
_CLIENT_SECONDS = 60


class _Clients:
    """A part of the runtime, since a forked child must not use its parent's sockets."""

    def __init__(self) -> None:
        self.by_identity: dict[str, tuple[float, Any]] = {}
        self.had_credentials: set[str] = set()
        self.lock = threading.Lock()


class Bucket:
    """Sends requests, once each. It keeps one client for as long as the credentials are good."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        if unknown := sorted(map(str, options.keys() - _OPTIONS - _IGNORED_OPTIONS)):
            raise CheckpointingException(
                f"storage_options for S3 has no {', '.join(unknown)}; it takes "
                f"{', '.join(sorted(_OPTIONS))}. The region goes in client_kwargs, as region_name"
            )
        self.name, self._options = name, options
        self.is_directory = name.endswith(("--x-s3", "--xa-s3"))  # The second is an access point's.
        self.server = ""  # What it calls itself, once it has answered.
        self._client: Any = None
        self._process, self._identity = 0, ""

    def checksum_for_parts(self) -> str | None:
        """MD5, for which None stands, costs more CPU time than all the rest of an upload."""
        knows_crc = self.is_directory or self.server.startswith(("AmazonS3", "MinIO"))
        chosen = self._options.get("s3_additional_kwargs", {})
        return cast(str | None, chosen.get("ChecksumAlgorithm", "CRC32" if knows_crc else None))

    def send(self, method: str, expected: Collection[str] = (), **fields: Any) -> Reply:
        """An error whose code is `expected` gives a reply with that code as "Refused"."""
        if self._process != os.getpid():
            self._identity = _identity(self._options)
            self._client, self._process = client_for(self._options), os.getpid()
        client, had_credentials = self._client, runtime.part(_Clients).had_credentials
        try:
            reply = self._send(client, method, {*expected, *_EXPIRED_CODES}, fields)
        except exceptions.NoCredentialsError as error:
            # A client looks only once, and takes a busy metadata service for the lack of one.
            self._client = client_for(self._options, expired=client)
            if self._identity in had_credentials:
                raise exceptions.MetadataRetrievalError(error_msg=error) from error
            raise
        had_credentials.add(self._identity)
        if reply.get("Refused") not in _EXPIRED_CODES:
            return reply
        self._client = client_for(self._options, expired=client)
        return self._send(self._client, method, expected, fields)

    def _send(self, client: Any, method: str, expected: Collection[str], fields: Reply) -> Reply:
        extra: Reply = {"ChecksumAlgorithm": "CRC32"} if self.is_directory else {}  # It has no MD5.
        extra |= self._options.get("s3_additional_kwargs", {})
        if self._options.get("requester_pays"):
            extra["RequestPayer"] = "requester"
        # The source of a copy is encrypted with the same key of the customer's.
        extra |= {
            f"CopySource{n}": value for n, value in extra.items() if n.startswith("SSECustomer")
        }
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extra = {name: value for name, value in extra.items() if name in model.input_shape.members}
        given = {name: value for name, value in (extra | fields).items() if value is not None}
        if "Body" in given:
            given |= _body_fields(given["Body"], given.get("ChecksumAlgorithm"))
        try:
            reply: Reply = getattr(client, method)(**given, Bucket=self.name)
        except exceptions.ClientError as error:
            if _code(error) not in expected:
                raise
            reply = {**error.response, "Refused": _code(error)}
        self.server = reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")
        return reply


def _body_fields(buffers: Sequence[Bytes], algorithm: str | None) -> Reply:
    """Object Lock requires a checksum. botocore computes those of the other algorithms."""
    fields: Reply = {"Body": Body(buffers)}
    if algorithm is None:
        fields["ContentMD5"] = _md5(buffers)
    elif algorithm == "CRC32":
        crc = Checksum.of(buffers).crc.to_bytes(4, "big")
        fields["ChecksumCRC32"] = base64.b64encode(crc).decode()
    return fields


def _identity(options: Mapping[str, Any]) -> str:
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return repr((options, environment))


def client_for(options: Mapping[str, Any], expired: object = None) -> Any:
    identity, now = _identity(options), time.monotonic()
    shared = runtime.part(_Clients)
    with shared.lock:
        clients = shared.by_identity
        for old in [key for key, (made, _) in clients.items() if now - made > _CLIENT_SECONDS]:
            del clients[old]
        if identity not in clients or clients[identity][1] is expired:
            clients[identity] = now, _new_client(options)
        return clients[identity][1]


def _new_client(options: Mapping[str, Any]) -> Any:
    arguments = {to: options[name] for name, to in _CLIENT_ARGUMENTS.items() if name in options}
    config = _CONFIG | options.get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}}
    if options.get("anon"):
        config["signature_version"] = UNSIGNED
    session = botocore.session.Session(profile=options.get("profile"))
    session.register_component("data_loader", _loader())
    # Asking before each body costs a round trip.
    session.unregister("before-call.s3", handlers.add_expect_header)
    session.register("before-sign.s3.DeleteObjects", _add_md5)
    arguments |= options.get("client_kwargs", {})
    return session.create_client("s3", config=Config(**config), **arguments)


@cache
def _loader() -> Any:
    """It keeps the parsed description of the service, which is most of a new client's cost."""
    return loaders.create_loader()


def _add_md5(request: Any, **_: object) -> None:
    """Older servers insist on it."""
    if "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = _md5([request.body])


def _md5(buffers: Sequence[Bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for buffer in buffers:
        digest.update(buffer)
    return base64.b64encode(digest.digest()).decode()


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def classify(error: Exception) -> Failure:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status in PASSING_STATUSES or _code(error) in _PASSING_CODES:
            return Failure.PASSING
        # Without a name, the error's body was cut off, or what answered is no S3 server.
        return Failure.UNREACHABLE if _code(error).isdigit() else Failure.FINAL
    if isinstance(error, exceptions.ConnectionError | exceptions.NoCredentialsError):
        return Failure.UNREACHABLE
    is_passing = isinstance(error, _PASSING_ERRORS) or _STILL_EXPIRED in str(error)
    return Failure.PASSING if is_passing else Failure.FINAL
