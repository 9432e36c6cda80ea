"""The store for any file system that fsspec knows. It uses only calls that expand no globs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from fsspec.asyn import AsyncFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.spec import AbstractBufferedFile

from ..errors import CheckpointCorruptError, CheckpointStorageError, describe
from .remote import PASSING_STATUSES, Failure, RemoteStore
from .store import Bytes, FileWriter, MissingFileError, Result, checked_name, scatter

log = logging.getLogger("dist_ckpt")

_NO_CACHES = {"skip_instance_cache": True, "use_listings_cache": False}
# The Hugging Face Hub's reasons for a FileNotFoundError that are not about the file.
_NO_REPOSITORY = {"RepositoryNotFoundError", "GatedRepoError", "RevisionNotFoundError"}


class FileSystemStore(RemoteStore):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._turn: AbstractContextManager[object] = nullcontext()
        self._fs, root = self._once("", partial(_connect, url, options), "open")
        root, mark, query = root.partition("?") if root.startswith("http") else (root, "", "")
        self._root, self._query = root.rstrip("/"), mark + query
        self._is_hub = self._fs.protocol == "hf"
        if isinstance(self._fs, AsyncFileSystem) or self._is_hub:
            self.concurrency, self.file_streams = 16, 8  # A file's writer sends one part at a time.
        else:
            self._turn = threading.RLock()  # Many of them have one connection, or one open file.

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        with self._turn:
            file = self._request("write", name, partial(self._open, name))
            try:
                yield _Writer(file, partial(self._once, name))
                self._once(name, file.close)
            except BaseException:
                self._discard(name, file)
                raise

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        wanted = sum(map(len, buffers))
        if not wanted:
            self.existing_size(name)
            return
        data = self._ask("read", name, self._read, start=offset, end=offset + wanted)
        if data is None:
            raise MissingFileError(f"{self.path(name)} is missing")
        if len(data) < wanted:
            raise CheckpointCorruptError(f"{self.path(name)} is truncated")
        if len(data) > wanted:
            cause = "the server ignores range requests; put simplecache:: before the URL"
            raise self._failed("read", name, cause)
        scatter([data], buffers)

    def size(self, name: str) -> int | None:
        info = self._ask("examine", name, self._info)
        if info is None or info["type"] == "directory":
            return None
        if info["size"] is None:
            raise self._failed("examine", name, "the server does not tell its size")
        return int(info["size"])

    def list(self, folder: str = "") -> list[str]:
        start = f"{self._full(folder).removesuffix(self._query).strip('/')}/".lstrip("/")
        entries = self._ask("list", folder, self._fs.ls, detail=False) or ()
        paths = (entry.strip("/") for entry in entries)
        return sorted({p.removeprefix(start) for p in paths if p.startswith(start)} - {""})

    def delete(self, name: str) -> None:
        info = self._ask("examine", checked_name(name), self._fs.info)
        if info is None:
            return
        if info["type"] != "directory" or info.get("islink"):
            self._ask("delete", name, self._fs.rm_file)
            return
        for child in self.list(name):
            self.delete(f"{name}/{child}")
        if self._ask("examine", name, self._fs.info):  # In a bucket it went with its last file.
            self._ask("delete", name, self._fs.rmdir)

    def _classify(self, error: Exception) -> Failure:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        # By name, since the Hub's HTTP client is another package in each of its major releases.
        kinds = {kind.__name__ for kind in type(getattr(cause, "os_error", cause)).__mro__}
        if kinds & {"ConnectionRefusedError", "ConnectError"}:
            return Failure.UNREACHABLE
        status = getattr(getattr(cause, "response", None), "status_code", None)
        transient = (
            isinstance(cause, ConnectionError | TimeoutError)
            or "TransportError" in kinds
            or getattr(cause, "status", status) in PASSING_STATUSES
        )
        return Failure.PASSING if transient else Failure.FINAL

    def _read(self, path: str, start: int, end: int) -> Any:
        if self._is_hub or isinstance(self._fs, ArrowFSWrapper):
            # Their `cat_file` reads megabytes ahead, or seeks in a stream that cannot.
            with self._fs.open(path, "rb", cache_type="none", seekable=True) as file:
                file.seek(start)
                return file.read(end - start)
        return self._fs.cat_file(path, start=start, end=end)

    def _info(self, path: str) -> Any:
        # For a path below a file, the Hub gets a kind of request that its mirrors refuse.
        if self._is_hub and path.count("/") > 2 and self._fs.isfile(path.rpartition("/")[0]):
            return None
        return self._fs.info(path)

    def _full(self, name: str) -> str:
        path = f"{self._root}/{checked_name(name)}" if name else self._root
        return (path if self._root else path.lstrip("/")) + self._query

    def _ask(self, action: str, name: str, method: Callable[..., Any], **arguments: Any) -> Any:
        """The method's result for a path; None if that does not exist."""

        def attempt() -> Any:
            try:
                with self._turn:
                    return method(self._full(name), **arguments)
            except (FileNotFoundError, NotADirectoryError) as error:
                # The HTTP file system calls every failure a missing file.
                cause = error.__cause__
                is_http = type(cause).__module__.startswith("aiohttp")
                if cause and is_http and getattr(cause, "status", None) != 404:
                    raise cause from None
                if type(cause).__name__ in _NO_REPOSITORY:
                    raise
                return None

        return self._request(action, name, attempt)

    def _open(self, name: str) -> Any:
        path = self._full(name)
        # An object store has no folders, and would try to make the bucket.
        if not isinstance(self._fs, AsyncFileSystem):
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        with suppress(NotImplementedError):
            return self._fs.open(path, "wb")
        raise self._failed("write", name, "the file system is read-only")

    def _once(self, name: str, step: Callable[[], Result], action: str = "write") -> Result:
        """A step that is not repeated, as those of a stream cannot be."""
        try:
            return step()
        except Exception as error:
            cause = describe(error)
        raise self._failed(action, name, cause)

    def _discard(self, name: str, file: Any) -> None:
        """Closing a file, or only dropping it, would publish what has been written so far."""
        try:
            if isinstance(file, AbstractBufferedFile):
                file.closed = True
                self._once(name, file.discard)
            else:
                self._once(name, file.close)
            self.delete(name)
        except CheckpointStorageError as error:
            log.warning("A partial file stays until the next save there: %s", error)


class _Writer:
    def __init__(self, file: Any, once: Callable[[Callable[[], object]], object]) -> None:
        self._file, self._once = file, once

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        for buffer in buffers:
            self._once(partial(self._file.write, bytes(buffer)))


def _connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    *outer, last = (link.partition("://")[0] for link in url.split("::"))
    # Each link of a chain has its own options, under its protocol's name.
    links = {link: _NO_CACHES | options.get(link, {}) for link in (*outer, last)}
    fs, root = url_to_fs(url, **({**options, **links} if outer else {**_NO_CACHES, **options}))
    return fs, root
