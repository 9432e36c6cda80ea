"""The store for S3, and for servers that speak its protocol."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

from fsspec.config import conf as fsspec_defaults

from ...concurrency import run_parallel, run_together
from ...errors import CheckpointCorruptError, CheckpointingException, CheckpointStorageError
from ..remote import Failure, RemoteStore
from ..store import (
    Bytes,
    FileWriter,
    Head,
    MissingFileError,
    Store,
    checked_name,
    scatter,
    version_of,
)
from ..urls import LOGIN
from .client import Bucket, Reply, classify
from .parts import MOST_PARTS, PartWriter, part_size

log = logging.getLogger("dist_ckpt")

_RECEIVE_BYTES = 256 << 10
_DEFAULT_CONCURRENCY = 16
_CONDITION_REFUSALS = ("PreconditionFailed", "NoSuchKey", "NotImplemented")
_ABORTED = "its upload was aborted; is another job saving there?"
# The ARN of an access point stands for a bucket, and has slashes of its own.
_BUCKET = re.compile(r"arn:[^/]*:(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+|[^/]*")


class S3Store(RemoteStore):
    has_atomic_put = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        login = LOGIN.search(url)
        in_url = {"key": unquote(login[1]), "secret": unquote(login[2])} if login else {}
        merged = {**fsspec_defaults.get("s3", {}), **in_url, **options}
        super().__init__(url, {name: value for name, value in merged.items() if value is not None})
        path = self._shown.partition("://")[2]
        bucket = _BUCKET.findall(path)[0]
        folder = path.removeprefix(bucket)
        if not bucket:
            raise CheckpointingException("The URL names no bucket; write s3://bucket/folder")
        self._bucket = Bucket(bucket, self._options)
        self._prefix = "".join(f"{step}/" for step in folder.split("/") if step)
        self._shown = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self.concurrency = self._options.get("max_concurrency", _DEFAULT_CONCURRENCY)
        if not isinstance(self.concurrency, int) or self.concurrency < 1:
            raise CheckpointingException(
                f"max_concurrency must be a positive int, not {self.concurrency!r}"
            )
        self._slots = threading.Semaphore(self.concurrency)

    def parent(self) -> Store | None:
        return super().parent() if self._prefix else None

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        upload = _Upload(self, name, self._bucket.checksum_for_parts())
        writer = PartWriter(part_size(size_hint), self._slots, upload.begin, upload.send)
        try:
            yield writer
            if writer.count:
                writer.finish()
                upload.complete(writer.size)
            else:
                self._put(name, writer.unsent)
        except BaseException:
            writer.wait()  # A part that arrives after the abort would stay.
            upload.abort()
            raise

    def put(self, name: str, data: Bytes, if_version: str | None = None) -> bool:
        return self._put(name, [data], **_condition(if_version))

    def copy(self, source: str, name: str, if_version: str | None = None) -> bool:
        # Always in parts: a single request is limited to 5 GB, and fewer servers take conditions.
        size = self.existing_size(source)
        upload = _Upload(self, name, None)  # MinIO cannot give a copied part a checksum.
        before = version_of(self.head(name, 1)) if if_version is None else if_version
        step = part_size(size)

        def send(start: int) -> None:
            upload.copy(start // step + 1, source, range(start, min(start + step, size)), size)

        refusal: str | None = "unfinished"
        try:
            upload.begin()
            run_parallel(send, range(0, max(size, 1), step), self.concurrency)
            refusal = upload.try_to_complete(**_condition(if_version))
        finally:
            if refusal:
                upload.abort()
        if refusal == "NoSuchUpload" and version_of(self.head(name, 1)) == before:
            raise self._failed("write", name, _ABORTED)
        return not refusal

    def abort_writes(self, name: str) -> None:
        self._abort_uploads(name, self._key(name))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        wanted = sum(map(len, buffers))
        if not wanted:
            self.existing_size(name)
            return
        head = self._get(name, offset, wanted, partial(scatter, buffers=buffers))
        if head is None:
            raise MissingFileError(f"{self.path(name)} is missing")
        if head.size < offset + wanted:
            raise CheckpointCorruptError(f"{self.path(name)} is truncated")

    def head(self, name: str, length: int) -> Head | None:
        head = self._get(name, 0, length, b"".join)
        if head is None or head.size:
            return head
        # An empty object has no range to give, and the refusal does not tell its version.
        reply = self._call("read", name, "head_object", {"404", "NoSuchKey"}, Key=self._key(name))
        if reply.get("ContentLength") == 0:
            return head._replace(version=reply.get("ETag"))
        return self._get(name, 0, length, b"".join)

    def size(self, name: str) -> int | None:
        # Not a HEAD request, whose errors do not tell a missing key from a missing bucket.
        head = self._get(name, 0, 1, b"".join)
        return None if head is None else head.size

    def list(self, folder: str = "") -> list[str]:
        start = len(self._folder_key(folder))
        return sorted({key[start:].rstrip("/") for key in self._keys(folder, Delimiter="/")} - {""})

    def delete(self, name: str) -> None:
        _, keys, _ = run_together(
            partial(self.delete_file, name),
            partial(self._keys, name),
            partial(self._abort_uploads, name, self._folder_key(name)),
        )
        batches = [keys[first : first + 1000] for first in range(0, len(keys), 1000)]
        run_parallel(partial(self._delete_keys, name), batches, self.concurrency)

    def delete_file(self, name: str) -> None:
        self._call("delete", name, "delete_object", {"NoSuchKey"}, Key=self._key(name))

    def _classify(self, error: Exception) -> Failure:
        return classify(error)

    def _key(self, name: str) -> str:
        return self._prefix + checked_name(name)

    def _folder_key(self, folder: str) -> str:
        return f"{self._key(folder)}/" if folder else self._prefix

    def _call(
        self, action: str, name: str, method: str, expected: Collection[str] = (), **fields: Any
    ) -> Reply:
        attempt = partial(self._bucket.send, method, expected, **fields)
        return self._request(action, name, attempt, is_cleanup=action == "abort the upload of")

    def _put(self, name: str, buffers: Sequence[Bytes], **condition: str) -> bool:
        expected = _CONDITION_REFUSALS if condition else ()
        fields = {"Key": self._key(name), "Body": buffers, **condition}
        refusal = self._call("write", name, "put_object", expected, **fields).get("Refused")
        return self._put(name, buffers) if refusal == "NotImplemented" else not refusal

    def _get(
        self, name: str, offset: int, length: int, take: Callable[[Iterator[bytes]], bytes | None]
    ) -> Head | None:
        def attempt() -> Head | None:
            span = f"bytes={offset}-{offset + length - 1}"
            expected = ("NoSuchKey", "InvalidRange")
            reply = self._bucket.send("get_object", expected, Key=self._key(name), Range=span)
            if refusal := reply.get("Refused"):
                return None if refusal == "NoSuchKey" else Head(0, b"", None)
            with closing(reply["Body"]) as body:
                if "ContentRange" not in reply and (offset or reply["ContentLength"] > length):
                    raise self._failed("read", name, "the server ignores range requests")
                data = take(body.iter_chunks(_RECEIVE_BYTES))
            size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
            return Head(int(size), data or b"", reply.get("ETag"))

        return self._request("read", name, attempt)

    def _keys(self, folder: str, **fields: str) -> Sequence[str]:
        keys = []
        while True:
            prefix = self._folder_key(folder)
            page = self._call("list", folder, "list_objects_v2", (), Prefix=prefix, **fields)
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return keys
            fields["ContinuationToken"] = page["NextContinuationToken"]

    def _delete_keys(self, name: str, keys: Sequence[str]) -> None:
        batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        reply = self._call("delete", name, "delete_objects", {"NotImplemented"}, Delete=batch)
        # The batch succeeds even if single keys fail. On their own, they are retried or raise.
        failed = keys if "Refused" in reply else [error["Key"] for error in reply.get("Errors", ())]
        delete = partial(self._call, "delete", name, "delete_object", {"NoSuchKey"})
        run_parallel(lambda key: delete(Key=key), failed, self.concurrency)

    def _abort_uploads(self, name: str, prefix: str, keep: str = "") -> None:
        """Abort the unfinished uploads whose keys begin with `prefix`. No listing shows them."""
        fields, refusals = {"Prefix": prefix}, ("AccessDenied", "NotImplemented")
        if self._bucket.is_directory:  # It knows only whole folders.
            fields["Prefix"] = prefix[: prefix.rfind("/") + 1]
        while True:
            page = self._call("list", name, "list_multipart_uploads", refusals, **fields)
            if refusal := page.get("Refused"):
                log.info("Cannot look for open uploads in %s: %s", self.path(name), refusal)
                return
            if self._bucket.server.startswith("MinIO") and fields["Prefix"].endswith("/"):
                fields = {"Prefix": ""}  # It knows only whole keys, and the whole bucket.
                continue
            for upload in page.get("Uploads", ()):
                key = upload["Key"]
                inside = key.startswith(prefix) if prefix.endswith("/") else key == prefix
                if inside and upload["UploadId"] != keep:
                    self._abort(name, key, upload["UploadId"])
            if not page.get("IsTruncated"):
                return
            fields["KeyMarker"] = page["NextKeyMarker"]
            if not self._bucket.is_directory:
                fields["UploadIdMarker"] = page["NextUploadIdMarker"]

    def _abort(self, name: str, key: str, upload_id: str) -> None:
        method, gone = "abort_multipart_upload", {"NoSuchUpload"}
        self._call("abort the upload of", name, method, gone, Key=key, UploadId=upload_id)


def _condition(if_version: str | None) -> dict[str, str]:
    if if_version is None:
        return {}
    return {"IfMatch": if_version} if if_version else {"IfNoneMatch": "*"}


class _Upload:
    """The requests of one multipart upload."""

    def __init__(self, store: S3Store, name: str, algorithm: str | None) -> None:
        self._store, self._name, self._key = store, name, store._key(name)
        self._id, self._algorithm = "", algorithm
        self._parts: dict[int, Reply] = {}

    def begin(self) -> None:
        store, attempts = self._store, 0
        fields = {"Key": self._key, "ChecksumAlgorithm": self._algorithm}

        def attempt() -> Reply:
            nonlocal attempts
            attempts += 1
            return store._bucket.send("create_multipart_upload", (), **fields)

        reply = store._request("write", self._name, attempt)
        # An older server passes over the algorithm, and does not name it in its reply.
        self._id, self._algorithm = reply["UploadId"], reply.get("ChecksumAlgorithm")
        if attempts > 1:  # An attempt whose reply was lost has opened an upload too.
            store._abort_uploads(self._name, self._key, keep=self._id)

    def send(self, number: int, buffers: Sequence[Bytes]) -> None:
        if number > MOST_PARTS:
            cause = f"it needs more than {MOST_PARTS} parts; use more ranks or writer threads"
            raise self._store._failed("write", self._name, cause)
        checksum = {"ChecksumAlgorithm": self._algorithm} if self._algorithm else {}
        self._note(number, self._call("upload_part", PartNumber=number, Body=buffers, **checksum))

    def copy(self, number: int, source: str, span: range, size: int) -> None:
        """Make a part of a span of another file, which has `size` bytes."""
        store = self._store
        fields: Reply = {"CopySource": {"Bucket": store._bucket.name, "Key": store._key(source)}}
        if len(span) < size:  # Amazon refuses a range of a small source.
            fields["CopySourceRange"] = f"bytes={span.start}-{span.stop - 1}"
        expected = {"NoSuchKey", "NotImplemented"}
        reply = self._call("upload_part_copy", expected, PartNumber=number, **fields)
        if "Refused" in reply:  # The read says so if the source is missing.
            self.send(number, [store.read_bytes(source, span.start, len(span))])
        else:
            self._note(number, reply["CopyPartResult"])

    def complete(self, size: int) -> None:
        # An attempt whose reply was lost may have completed it.
        if self.try_to_complete() and self._store.size(self._name) != size:
            raise self._store._failed("write", self._name, _ABORTED)

    def try_to_complete(self, **condition: str) -> str | None:
        """Returns the server's refusal, if any."""
        parts = [{"PartNumber": number, **part} for number, part in sorted(self._parts.items())]
        expected = ("NoSuchUpload", *(_CONDITION_REFUSALS if condition else ()))
        fields = {"MultipartUpload": {"Parts": parts}, **condition}
        refusal = self._call("complete_multipart_upload", expected, **fields).get("Refused")
        return self.try_to_complete() if refusal == "NotImplemented" else refusal

    def abort(self) -> None:
        try:
            if self._id:
                self._store._abort(self._name, self._key, self._id)
        except CheckpointStorageError as error:
            log.warning("An upload stays open until the next save there: %s", error)

    def _note(self, number: int, reply: Reply) -> None:
        """If the upload began with a checksum algorithm, its completion repeats each part's."""
        wanted = ("ETag", f"Checksum{self._algorithm}")
        self._parts[number] = {key: reply[key] for key in wanted if key in reply}

    def _call(self, method: str, expected: Collection[str] = (), **fields: Any) -> Reply:
        fields |= {"Key": self._key, "UploadId": self._id}
        return self._store._call("write", self._name, method, expected, **fields)
