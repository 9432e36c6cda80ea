"""Checkpoints at fsspec URLs other than s3://."""

import base64
import shutil
import threading
import traceback
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from s3fs import S3FileSystem

import dist_ckpt
from dist_ckpt import CheckpointNotFoundError, CheckpointStorageError
from dist_ckpt.storage.location import open_store
from dist_ckpt.storage.urls import redact_url, url_above, url_below
from tests.support.helpers import stored_step
from tests.support.ranks import free_port
from tests.support.s3_states import is_tidy, save_at, step_at


class OtherCloud(S3FileSystem):
    """Stands for any asynchronous object store that has no store of its own here."""

    protocol = "cloud"


fsspec.register_implementation("cloud", OtherCloud)


@pytest.fixture
def memory():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    if MemoryFileSystem().exists(url):
        MemoryFileSystem().rm(url, recursive=True)


def test_memory(memory):
    url = f"{memory}/run[1]*"
    save_at(0, 1, f"{memory}/run1", None, 9)
    save_at(0, 1, url, None, 0)
    with dist_ckpt.AsyncCallsQueue(persistent=False) as queue:
        queue.schedule_async_request(save_at(0, 1, url, None, 1, async_sharded_save=True))
    assert step_at(url, None) == 1 and len(open_store(url).list()) == 4
    open_store(memory).delete("run[1]*")
    assert open_store(memory).list() == ["run1"] and step_at(f"{memory}/run1", None) == 9


def test_a_worker_process_cannot_save_into_the_trainers_memory(memory):
    save_at(0, 1, memory, None, 0)
    with (
        pytest.raises(CheckpointStorageError, match="persistent=False"),
        dist_ckpt.AsyncCallsQueue(persistent=True) as queue,
    ):
        queue.schedule_async_request(save_at(0, 1, memory, None, 1, async_sharded_save=True))
    assert step_at(memory, None) == 0


def test_another_object_store(s3):
    url = s3.url("run[1]")
    there = url.replace("s3:", "cloud:")
    for step in range(2):
        save_at(0, 1, there, s3.options, step)
    assert step_at(there, s3.options) == step_at(url, s3.options) == 1 and is_tidy(s3, url)


def test_a_failed_write_publishes_nothing(s3, memory):
    url = s3.url()
    cloud = open_store(url.replace("s3:", "cloud:"), s3.options | {"default_block_size": 5 << 20})
    for store in (cloud, open_store(memory)):
        for size in (10, 6 << 20):
            with pytest.raises(ZeroDivisionError), store.create("file") as file:
                file.write([bytes(size)])
                raise ZeroDivisionError
        del file
        assert store.list() == []
    assert not s3.open_uploads(url)


def test_a_chain_through_a_cache(s3):
    url = s3.url()
    for step in range(2):
        save_at(0, 1, f"simplecache::{url}", {"s3": s3.options}, step)
        assert (
            step_at(url, s3.options) == step_at(f"simplecache::{url}", {"s3": s3.options}) == step
        )


def test_a_checkpoint_in_a_zip_file(path, tmp_path):
    save_at(0, 1, path, None, 2)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, path.name)
    assert step_at(f"zip://{path.name}::{archive}", None) == 2
    assert step_at(f"zip://{path.name}::file://{archive}", None) == 2


def test_a_file_system_with_real_folders(path):
    for step in range(2):
        save_at(0, 1, f"local://{path}", None, step)
    assert stored_step(path) == 1 and len(list(path.iterdir())) == 4


LOGIN, QUERY = "reader:pass-word", "signature=do-not-show"


class Files(SimpleHTTPRequestHandler):
    """It wants a login or a signature. It serves ranges if the server says so."""

    def send_head(self):
        login = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if self.headers["Authorization"] != login and not self.path.endswith(f"?{QUERY}"):
            return self.send_error(401)
        return super().send_head()

    def do_GET(self):
        if not (self.server.has_ranges and self.headers["Range"]):
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def web(path):
    save_at(0, 1, path, None, 6)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=path.parent)) as server:
        server.has_ranges, server.place = True, f"127.0.0.1:{server.server_port}/{path.name}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_http_is_read_only(web):
    assert step_at(f"http://{LOGIN}@{web.place}", None) == 6
    assert step_at(f"http://{web.place}?{QUERY}", None) == 6
    with pytest.raises(CheckpointNotFoundError):
        step_at(f"http://{LOGIN}@{web.place}-absent", None)
    with pytest.raises(CheckpointStorageError, match="read-only"):
        save_at(0, 1, f"http://{LOGIN}@{web.place}-new", None, 0)


def test_http_without_ranges(web, path):
    web.has_ranges = False
    save_at(0, 1, path, None, 6, large=1)
    with pytest.raises(CheckpointStorageError, match="simplecache::"):
        step_at(f"http://{LOGIN}@{web.place}", None, large=1)
    assert step_at(f"simplecache::http://{LOGIN}@{web.place}", None, large=1) == 6


def test_http_failures_give_their_cause_and_no_secret(web):
    places = {web.place: "401", f"127.0.0.1:{free_port()}/x": "connect"}
    for place, cause in places.items():
        for url in (f"http://me:hush-hush@{place}", f"http://{place}?token=hush-hush"):
            with pytest.raises(CheckpointStorageError, match=cause) as caught:
                dist_ckpt.check_is_distributed_checkpoint(url)
            assert "hush-hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://KEY:se/cr+et@bucket/a@b", "s3://bucket/a@b"),
        ("s3://KEY:12/34@bucket/a", "s3://bucket/a"),
        ("s3://KEY:/34@bucket/a", "s3://bucket/a"),
        ("sftp://me:p@ss:word@host:22/run", "sftp://host:22/run"),
        ("https://token@host/run?sig=1&x=2", "https://host/run"),
        ("zip://run::ftp://me:word@host/a.zip", "zip://run::ftp://host/a.zip"),
        ("http://host:8000/run@2", None),
        ("s3://bucket/12:30@night?", None),
        ("abfs://container@account/run", None),
        ("/disk/a:b@c", None),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert redact_url(url) == (expected or url)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("/", "/x"),
        ("/disk/a::b?", "/disk/a::b?/x"),
        ("memory://", "memory://x"),
        ("s3://bucket/why?/", "s3://bucket/why?/x"),
        ("https://host/run/?sig=a/", "https://host/run/x?sig=a/"),
        ("simplecache::https://host/run?sig=1", "simplecache::https://host/run/x?sig=1"),
        ("filecache://::s3://bucket/run", "filecache://::s3://bucket/run/x"),
        ("zip://run::/all.zip", "zip://run/x::/all.zip"),
        ("zip://::file:///all.zip", "zip://x::file:///all.zip"),
        ("zip::https://host/all.zip?sig=1", "zip://x::https://host/all.zip?sig=1"),
        ("simplecache::zip://run::s3://b/all.zip", "simplecache::zip://run/x::s3://b/all.zip"),
    ],
)
def test_a_name_goes_into_the_path_of_a_url(address, expected):
    assert url_below(address, "x") == expected
    folder, name = url_above(url_below(expected, "y"))
    assert (folder, name) == (expected, "y")
