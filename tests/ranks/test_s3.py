"""Checkpoints at s3:// URLs, on a real server."""

import logging
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
import s3fs
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import CheckpointCorruptError, CheckpointingException, CheckpointStorageError
from dist_ckpt.storage.location import open_store
from dist_ckpt.storage.s3.parts import MOST_PARTS, Body, PartWriter, part_size
from dist_ckpt.testing.samples import blank, matches, same_bits, values
from tests.support.helpers import added_memory_mb, stored_step, whole
from tests.support.s3 import BUCKET, KEY, SECRET, prefix_of
from tests.support.s3_proxy import DENIED, refusal
from tests.support.s3_states import is_tidy, save_at, step_at

MIB = 1 << 20
MEGATRONS = Path(__file__).parents[1] / "data/foreign/mcore_0_16_torch_dist_tp2pp2/checkpoint"


def ordinary_tool(s3):
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, **s3.options)


def test_a_copy_between_bucket_and_disk_loads_in_both(s3, path):
    url, back = s3.url(), s3.url()
    save_at(0, 1, url, s3.options, 3, strategy="fsspec")
    ordinary_tool(s3).get(url, str(path), recursive=True)
    assert stored_step(path) == 3
    assert '"sharded_backend": "torch_dist"' in (path / "metadata.json").read_text()
    assert torch.load(path / "common.pt", weights_only=True)["step"] == 3
    theirs = {"rows": torch.empty(37, 50)}
    dcp.load(theirs, checkpoint_id=path, no_dist=True)
    assert same_bits(theirs["rows"], values("rows", (37, 50), step=3))
    save_at(0, 1, path, None, 4, strategy="fsspec")
    ordinary_tool(s3).put(str(path), back, recursive=True)
    assert step_at(back, s3.options, strategy="fsspec") == 4


def test_megatrons_checkpoint_in_a_bucket_loads_and_is_replaced(s3):
    url = s3.url()
    ordinary_tool(s3).put(str(MEGATRONS), url, recursive=True)
    expected = dist_ckpt.load_plain_tensors(MEGATRONS)
    assert expected
    assert matches(dist_ckpt.load_plain_tensors(url, storage_options=s3.options), expected)
    save_at(0, 1, url, s3.options, 1)
    assert step_at(url, s3.options) == 1 and is_tidy(s3, url)


def test_names_are_never_patterns_or_prefixes(s3):
    root = s3.url("run")
    names = ["a[1]", "a1", "a*", "a?", "a", "a b+ü%41#"]
    for step, name in enumerate(names):
        save_at(0, 1, f"{root}/{name}/", s3.options, step)
    store = open_store(root, s3.options)
    assert store.list() == sorted(names)
    for step, name in enumerate(names):
        assert step_at(f"{root}/{name}", s3.options) == step
        store.delete(name)
        assert store.list() == sorted(names[step + 1 :])


def test_listing_and_deleting_go_past_one_page(s3, monkeypatch):
    url = s3.url()
    store = open_store(url, s3.options | {"s3_additional_kwargs": {"MaxKeys": 2}})
    names = [f"many/{number}" for number in range(7)]
    for name in names:
        store.write_bytes(name, b"")
    assert [f"many/{name}" for name in store.list("many")] == names
    store.delete("many")
    assert not s3.keys(url)


def test_a_failed_write_publishes_nothing(s3):
    url = s3.url()
    store = open_store(url, s3.options)
    for size in (10, 9 * MIB):
        with pytest.raises(ZeroDivisionError), store.create("file") as file:
            file.write([bytes(size)])
            raise ZeroDivisionError
    assert not s3.keys(url) and not s3.open_uploads(url)


def test_reads_past_the_end_are_errors(s3):
    store = open_store(s3.url(), s3.options)
    store.write_bytes("file", b"12345")
    for offset in (3, 5, 9):
        with pytest.raises(CheckpointCorruptError, match="truncated"):
            store.read_into("file", offset, [memoryview(bytearray(3))])


def test_parts_are_equal_and_travel_together(s3, proxy):
    meeting = threading.Barrier(3, timeout=30)
    proxy.rule = lambda request: meeting.wait() and None if request.is_part else None
    # Transposed, so that it is staged through one reused buffer.
    state = {"w": whole("w", values("w", (2048, 2560)).T)}
    url = s3.url()
    dist_ckpt.save(state, url, storage_options=proxy.options)
    sizes = [int(r.headers["Content-Length"]) for r in proxy.requests if r.is_part]
    assert sorted(sizes)[1:] == [8 * MIB] * 2
    assert matches(dist_ckpt.load(blank(state), url, storage_options=s3.options), state)


@given(st.integers(0, 5 << 40))
def test_the_part_size_suits_any_object(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert part_size(size) * MOST_PARTS >= size * 1.05


@given(st.lists(st.binary(max_size=40)), st.integers(1, 30), st.integers(1, 20))
def test_parts_hold_the_stream_though_buffers_are_reused(pieces, part_bytes, read_size):
    sent = {}

    def send(number, buffers):
        body = Body(buffers)
        body.read(3)
        body.seek(0)
        sent[number] = b"".join(iter(lambda: body.read(read_size), b""))

    writer = PartWriter(part_bytes, threading.Semaphore(2), lambda: None, send)
    scratch = memoryview(bytearray(40))
    for piece in pieces:
        scratch[: len(piece)] = piece
        writer.write([b"", scratch[: len(piece)]])
    writer.finish()
    parts = [sent[number + 1] for number in range(len(sent))]
    assert b"".join(parts) == b"".join(pieces)
    assert all(len(part) == part_bytes for part in parts[:-1])


def measure_memory(rank, url, options):
    save_at(0, 1, url, options, 0, large=1)
    step_at(url, options, large=1)
    tensor = torch.ones(24, 1024, 1024)
    direct, staged = {"w": whole("w", tensor)}, {"w": whole("w", tensor.transpose(1, 2))}
    few = options | {"max_concurrency": 2}
    calls = [
        lambda: dist_ckpt.save(direct, url, storage_options=options),
        lambda: dist_ckpt.load(staged, url, storage_options=options, memory_budget=8 * MIB),
        lambda: dist_ckpt.save(staged, url, storage_options=few),
    ]
    return [added_memory_mb(call) for call in calls]


def test_memory_is_bounded(s3, ranks):
    """The tensor has 96 MiB."""
    [(direct, loading, staged)] = ranks(1).run(measure_memory, s3.url(), s3.options)
    assert direct < 16 and loading < 24 and staged < 56


def test_few_requests_and_few_spare_bytes(s3, proxy):
    url = s3.url()
    state = {
        f"{kind}.{n}": whole(f"{kind}.{n}", values(f"{kind}{n}", (2048,)))
        for kind in ("adam", "model")
        for n in range(300)
    }
    for _ in range(2):
        proxy.requests.clear()
        dist_ckpt.save(state, url, storage_options=proxy.options)
        assert len(proxy.requests) < 30
    proxy.requests.clear()
    weights = {key: leaf for key, leaf in state.items() if key.startswith("model")}
    assert matches(dist_ckpt.load(blank(weights), url, storage_options=proxy.options), weights)
    assert len(proxy.requests) < 12
    spans = [r.headers["Range"][6:].split("-") for r in proxy.requests if ".distcp" in r.path]
    assert sum(int(last) - int(first) for first, last in spans) < 1.25 * 300 * 8192


def test_overlapping_saves_to_one_location_keep_their_order(s3):
    url = s3.url()
    with dist_ckpt.AsyncCallsQueue(persistent=False) as queue:
        for step in range(4):
            request = save_at(0, 1, url, s3.options, step, async_sharded_save=True)
            queue.schedule_async_request(request)
    assert step_at(url, s3.options) == 3 and is_tidy(s3, url)


def test_the_aws_environment_is_enough(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    url = s3.url()
    save_at(0, 1, url, None, 5)
    assert step_at(url, None) == 5


def test_credentials_that_expire_are_read_again(s3, proxy, tmp_path, monkeypatch):
    def renew(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    def rule(request):
        if "expired-key" in request.headers["Authorization"]:
            with renewing:
                if KEY not in file.read_text():
                    renew(KEY)
            return refusal(400, "ExpiredToken")
        return None

    file, renewing, proxy.rule = tmp_path / "credentials", threading.Lock(), rule
    renew("expired-key")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    url = s3.url()
    save_at(0, 1, url, {"endpoint_url": proxy.options["endpoint_url"]}, 1)
    assert step_at(url, s3.options) == 1


@pytest.mark.parametrize("secret", [SECRET, quote(SECRET, safe="")])
def test_credentials_in_a_url_reach_the_worker_and_nothing_else(s3, proxy, caplog, secret):
    caplog.set_level(logging.DEBUG, "dist_ckpt")
    plain, stats = s3.url(), []
    url = plain.replace("://", f"://{KEY}:{secret}@")
    options = {"endpoint_url": proxy.options["endpoint_url"]}
    with dist_ckpt.AsyncCallsQueue(persistent=True) as queue:
        request = save_at(0, 1, url, options, 1, async_sharded_save=True, on_stats=stats.append)
        queue.schedule_async_request(request)
    assert step_at(url, options, on_stats=stats.append) == 1
    assert [each.location for each in stats] == [plain] * 2
    echo = DENIED._replace(body=DENIED.body.replace("by the proxy", f"{KEY} {SECRET}"))
    proxy.rule = lambda request: echo
    with pytest.raises(CheckpointStorageError, match=plain) as caught:
        step_at(url, options)
    store = open_store(plain, s3.options)
    texts = [caplog.text, repr(request), *traceback.format_exception(caught.value)]
    texts += [store.read_bytes(key).decode("latin-1") for key in s3.keys(plain)]
    assert not [text for text in texts if KEY in text or SECRET in text or secret in text]


def use_after_fork(rank, url, options):
    save_at(0, 1, url, options, 1)
    store = open_store(url, options)
    names = store.list()
    child = os.fork()
    try:
        assert all(store.list() == names and step_at(url, options) == 1 for _ in range(5))
        if not child:
            os._exit(0)
    finally:
        if not child:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_and_its_parent_both_work(s3, ranks):
    assert ranks(1).run(use_after_fork, s3.url(), s3.options) == [0]


def test_extra_request_fields_reach_the_objects(s3):
    url, extra = s3.url(), {"s3_additional_kwargs": {"Metadata": {"run": "7"}}}
    save_at(0, 1, url, s3.options | extra, 0, large=1)
    for key in s3.keys(url):
        found = s3.client.head_object(Bucket=BUCKET, Key=prefix_of(url) + key)["Metadata"]
        assert list(found.values()) == ["7"]


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://", {}, "names no bucket"),
        ("s3://bucket/x", {"region": "here"}, "has no region.*client_kwargs"),
        ("s3://bucket/x", {"max_concurrency": 0}, "max_concurrency must be"),
        ("s3://bucket/x", "key=1", "must be a dict"),
        ("s3://no such name/x", {}, "Invalid bucket name"),
        ("nonsense://x/y", {}, "Protocol not known"),
    ],
)
def test_bad_locations_and_options(url, options, message):
    with pytest.raises(CheckpointingException, match=message):
        dist_ckpt.save({}, url, storage_options=options)


PROGRAM = """
import sys
from dist_ckpt.saving import staged_write
from dist_ckpt.storage.location import open_store
import dist_ckpt.strategies.fsspec
open_store("local").list()
assert not {"fsspec", "botocore"} & set(sys.modules)
sys.modules["botocore"] = None
try:
    open_store("s3://bucket/x")
except dist_ckpt.errors.CheckpointingException as error:
    print(error)
del sys.modules["botocore"]
open_store("s3://bucket/x")
assert "torch" not in sys.modules
"""


def test_the_extra_is_imported_only_for_urls_and_needs_no_torch():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert "pip install 'dist_ckpt[s3]'" in done.stdout and not done.returncode, done.stderr
