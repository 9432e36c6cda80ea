"""Saves and loads through a proxy that fails, and beside other jobs."""

import itertools
import threading
import time
from collections import Counter
from functools import cache

import pytest
from botocore.exceptions import ClientError

import dist_ckpt
from dist_ckpt import CheckpointExistsError, CheckpointingException, CheckpointStorageError
from dist_ckpt.commit import conditional
from dist_ckpt.storage import remote
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from tests.support.helpers import warnings_of
from tests.support.ranks import Ranks, free_port
from tests.support.s3 import BUCKET, prefix_of
from tests.support.s3_proxy import (
    CUT_REPLY,
    CUT_REQUEST,
    DENIED,
    LOSE_REPLY,
    SLOW_DOWN,
    Proxy,
    Reply,
    refusal,
)
from tests.support.s3_states import (
    PLAIN_ROWS,
    ROWS,
    TOP_FILES,
    common_copies,
    is_tidy,
    save_at,
    step_at,
)

either_common_state = pytest.mark.parametrize("plain", [0, PLAIN_ROWS], ids=["small", "large"])


@pytest.fixture
def url(s3):
    """It holds step 0."""
    location = s3.url()
    save_at(0, 1, location, s3.options, 0)
    return location


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)


def each_at_first(fate, times=1):
    """A rule under which every distinct request meets `fate` before it passes."""
    seen, lock = Counter(), threading.Lock()

    def rule(request):
        identity = (request.method, request.path, str(request.query), request.headers["Range"])
        with lock:
            seen[identity] += 1
            return fate if seen[identity] % (times + 1) else None

    return rule


@pytest.mark.parametrize(
    "fate", [SLOW_DOWN, Reply(502, "<html>no XML"), CUT_REQUEST, CUT_REPLY, LOSE_REPLY], ids=str
)
@pytest.mark.parametrize("plain", [0, ROWS], ids=["small", "large"])
def test_every_request_may_fail_once(s3, proxy, url, fate, short_pauses, plain):
    proxy.rule = each_at_first(fate)
    save_at(0, 1, url, proxy.options, 1, large=1, plain=plain)
    assert step_at(url, proxy.options, large=1) == 1
    assert is_tidy(s3, url)


def test_throttling_that_outlasts_the_retries_of_s3fs(s3, proxy, url, ranks):
    began = []

    def rule(request):
        if request.is_part and not began:
            began.append(time.monotonic())
        return SLOW_DOWN if began and time.monotonic() < began[0] + 2.5 else None

    proxy.rule = rule
    ranks(2).run(save_at, 2, url, proxy.options, 1, large=2)
    assert step_at(url, s3.options, large=2) == 1 and is_tidy(s3, url)
    assert 4 < sum(request.is_part for request in proxy.requests) < 60  # It backs off.


def save_in_a_worker(rank, url, options, **arguments):
    with dist_ckpt.AsyncCallsQueue(persistent=True) as queue:
        request = save_at(rank, 2, url, options, 1, large=2, async_sharded_save=True, **arguments)
        queue.schedule_async_request(request)


def save_directly(rank, url, options, **arguments):
    save_at(rank, 2, url, options, 1, large=2, **arguments)


@pytest.mark.parametrize("save", [save_directly, save_in_a_worker])
def test_a_refused_part_fails_all_ranks_and_leaves_nothing(s3, proxy, url, ranks, save):
    proxy.rule = lambda r: (
        DENIED if r.query.get("partNumber") == ["2"] and "__1_" in r.path else None
    )
    message = ranks(2).fail(CheckpointStorageError, save, url, proxy.options)
    assert "rank 1" in message and "__1_" in message and "AccessDenied" in message
    assert step_at(url, s3.options) == 0 and is_tidy(s3, url)


def test_endless_throttling_ends_at_a_deadline(s3, proxy, url):
    proxy.rule = lambda request: SLOW_DOWN if request.is_part else None
    with pytest.raises(CheckpointStorageError, match=r"distcp.*SlowDown.*tried \d+ times"):
        save_at(0, 1, url, proxy.options, 1, large=1, timeout=3)
    assert step_at(url, s3.options) == 0 and is_tidy(s3, url)


def test_a_server_that_goes_away(s3, proxy, url, ranks):
    proxy.rule = lambda request: proxy.go_away() if request.is_part else None
    message = ranks(2).fail(CheckpointStorageError, save_directly, url, proxy.options, timeout=5)
    assert "Could not connect" in message and url in message
    assert step_at(url, s3.options) == 0
    assert s3.open_uploads(url)
    save_at(0, 1, url, s3.options, 2)
    assert is_tidy(s3, url)


def test_the_next_save_aborts_the_uploads_of_killed_ranks_and_no_others(s3, proxy, url):
    strangers = [f"{url}/notes.bin", f"{url}-2/save-{'0' * 12}-{'0' * 12}/__0_0.distcp"]
    for stranger in strangers:
        _, _, bucket, key = stranger.split("/", 3)
        s3.client.create_multipart_upload(Bucket=bucket, Key=key)
    reached, killed = threading.Event(), threading.Event()

    def rule(request):
        if request.is_part:
            reached.set()
            killed.wait(60)

    proxy.rule = rule
    with Ranks(1) as world:
        world.start(save_at, 1, url, proxy.options, 1, large=1)
        assert reached.wait(60)
    killed.set()
    assert len(s3.open_uploads(url)) == 2 and step_at(url, s3.options) == 0
    save_at(0, 1, url, s3.options, 2)
    assert [key.rpartition("/")[2] for key in s3.open_uploads(url)] == ["notes.bin"]
    assert s3.open_uploads(f"{url}-2")


def changes_storage(request):
    """Of the trials of the server's conditions, which are all alike, only one counts."""
    return request.method != "GET" and (
        "/probe-" not in request.path or request.path.endswith("-4")
    )


def marker_matches(s3, url):
    """With the marker there, a verified load checks the files that Megatron would read."""
    return set(s3.keys(url)) >= TOP_FILES and step_at(url, s3.options) is not None


@pytest.mark.parametrize("first_save", [True, False])
@either_common_state
def test_an_outage_from_any_step_on(s3, proxy, first_save, plain):
    """The save can do nothing more, as if it had been killed."""
    outcomes = set()
    for moment in itertools.count():
        url, count, out = s3.url(), itertools.count(), []
        if not first_save:
            save_at(0, 1, url, s3.options, 0, plain=plain)

        def rule(request, count=count, out=out, moment=moment):
            if changes_storage(request) and next(count) == moment:
                out.append(True)
            return DENIED if out else None

        proxy.rule = rule
        try:
            _, warnings = warnings_of(save_at, 0, 1, url, proxy.options, 1, plain=plain)
            assert bool(warnings) == bool(out)
            expected = 1
        except CheckpointStorageError:
            expected = None if first_save else 0
        exists = dist_ckpt.check_is_distributed_checkpoint(url, storage_options=s3.options)
        assert (step_at(url, s3.options) if exists else None) == expected
        outcomes.add(expected)
        save_at(0, 1, url, s3.options, 2)
        assert is_tidy(s3, url)
        if not out:
            break
    assert len(outcomes) == 2


def test_a_refused_commit_puts_the_marker_back(s3, proxy, url):
    proxy.rule = lambda request: DENIED if request.is_commit else None
    with pytest.raises(CheckpointStorageError, match=r"\.metadata.*AccessDenied"):
        save_at(0, 1, url, proxy.options, 1)
    assert marker_matches(s3, url) and step_at(url, s3.options) == 0


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_commit_that_never_gets_a_reply_is_read_back(s3, proxy, overwrite):
    url = s3.url()
    proxy.rule = lambda request: LOSE_REPLY if request.is_commit else None
    save_at(0, 1, url, proxy.options, 1, overwrite=overwrite, timeout=2)
    assert step_at(url, s3.options) == 1 and is_tidy(s3, url)


def test_a_server_that_goes_away_with_the_reply_to_the_commit(s3, proxy, url):
    def rule(request):
        if any(earlier.is_commit for earlier in proxy.requests[:-1]):
            proxy.go_away()
        return LOSE_REPLY if request.is_commit else None

    proxy.rule = rule
    with pytest.raises(CheckpointStorageError, match="either the previous state or the new one"):
        save_at(0, 1, url, proxy.options, 1, timeout=2)
    assert step_at(url, s3.options) == 1


def test_a_commit_is_not_tried_again_once_the_caller_has_given_up(s3, proxy, url):
    given_up = threading.Event()

    def rule(request):
        if request.is_commit and not given_up.is_set():
            given_up.wait(60)
            return SLOW_DOWN
        return None

    proxy.rule, before = rule, set(threading.enumerate())
    with pytest.raises(dist_ckpt.CheckpointTimeoutError, match="did not answer"):
        save_at(0, 1, url, proxy.options, 1, timeout=2)
    given_up.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "dist_ckpt":
            thread.join(60)
    assert sum(request.is_commit for request in proxy.requests) == 1
    assert step_at(url, s3.options) == 0


@pytest.mark.parametrize(
    "reply", [refusal(501, "NotImplemented"), refusal(412, "PreconditionFailed")]
)
@either_common_state
def test_a_server_without_working_conditions(s3, proxy, reply, plain):
    url = s3.url()
    proxy.rule = lambda r: reply if r.headers["If-Match"] or r.headers["If-None-Match"] else None
    for step in range(2):
        save_at(0, 1, url, proxy.options, step, plain=plain)
        assert step_at(url, s3.options) == step and is_tidy(s3, url)
        assert common_copies(s3, url) == 2


@pytest.mark.parametrize("method", ["PUT", "POST"])
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_both_copies_stay_on_a_server_that_ignores_a_condition(s3, proxy, url, method, header):
    def rule(request):
        if request.method != method or not request.headers[header] or "probe" not in request.path:
            return None
        return Reply(200, "<CompleteMultipartUploadResult/>" if method == "POST" else "")

    proxy.rule = rule
    save_at(0, 1, url, proxy.options, 1, plain=PLAIN_ROWS)
    assert step_at(url, s3.options) == 1 and common_copies(s3, url) == 2


def is_copy(request):
    return request.path.endswith("/checkpoint/common.pt") and request.is_part


@pytest.mark.parametrize("can_copy", [True, False])
def test_a_large_common_state_is_sent_and_stored_once(s3, proxy, url, can_copy):
    if not can_copy:
        lacking = refusal(501, "NotImplemented")
        proxy.rule = lambda request: lacking if request.headers["x-amz-copy-source"] else None
    save_at(0, 1, url, proxy.options, 1, plain=ROWS)
    assert step_at(url, s3.options) == 1 and is_tidy(s3, url)
    assert common_copies(s3, url) == (1 if fences(s3) else 2)
    sent = [int(request.headers["Content-Length"]) for request in filter(is_copy, proxy.requests)]
    assert sent == [0, 0] if can_copy else 0 < max(sent) <= 8 << 20


@cache
def fences(s3):
    """Whether the server refuses to complete an upload whose condition does not hold."""
    where = {"Bucket": BUCKET, "Key": prefix_of(s3.url()) + "trial"}
    s3.client.put_object(**where, Body=b"old")
    where["UploadId"] = s3.client.create_multipart_upload(**where)["UploadId"]
    part = {
        "PartNumber": 1,
        "ETag": s3.client.upload_part(**where, PartNumber=1, Body=b"new")["ETag"],
    }
    try:
        s3.client.complete_multipart_upload(
            **where, MultipartUpload={"Parts": [part]}, IfMatch='"0"'
        )
    except ClientError:
        s3.client.close()  # MinIO drops the connection after a refusal.
        return True
    return False


@either_common_state
@pytest.mark.parametrize("first_save", [True, False])
def test_a_late_write_does_not_replace_the_only_copy(s3, proxy, ranks, plain, first_save):
    """The stalled job dies as soon as its request has arrived, so it mends nothing."""
    url, late = s3.url(), []
    if not first_save:
        save_at(0, 1, url, s3.options, 0)

    def rule(request):
        if late:
            return DENIED
        is_write = (
            "uploadId" in request.query
            if request.method == "POST"
            else request.method == "PUT" and not request.is_part
        )
        if is_write and request.path.endswith("/checkpoint/common.pt"):
            ranks(1).run(another_job, url, sparing.options, True, PLAIN_ROWS)
            late.append(request)
        return None

    with Proxy(s3) as sparing:  # Its job cannot abort the stalled upload.
        sparing.rule = lambda r: DENIED if r.method == "GET" and "uploads" in r.query else None
        proxy.rule = rule
        warnings_of(save_at, 0, 1, url, proxy.options, 1, plain=plain)
    assert late
    if fences(s3):
        assert common_copies(s3, url) == 1 and marker_matches(s3, url)
    assert step_at(url, s3.options, verify=fences(s3)) == 2


def test_an_empty_common_file_is_replaced_on_a_condition(s3, proxy):
    url = s3.url()
    s3.client.put_object(Bucket=BUCKET, Key=prefix_of(url) + "common.pt", Body=b"")
    save_at(0, 1, url, proxy.options, 1)
    writes = [r for r in proxy.requests if r.method == "PUT" and "checkpoint/common" in r.path]
    assert [bool(request.headers["If-Match"]) for request in writes] == [True]


def another_job(rank, url, options, overwrite, plain):
    try:
        save_at(0, 1, url, options, 2, plain=plain, overwrite=overwrite)
    except CheckpointExistsError:
        return False
    return True


@pytest.mark.parametrize(
    ("overwrite", "plain", "others_plain"),
    [(True, 0, 0), (False, 0, 0), (True, 0, PLAIN_ROWS), (True, PLAIN_ROWS, PLAIN_ROWS)],
)
def test_another_job_saves_at_any_step(s3, proxy, ranks, overwrite, plain, others_plain):
    outcomes = set()
    for moment in itertools.count():
        url, count, other = s3.url(), itertools.count(), []
        if overwrite:
            save_at(0, 1, url, s3.options, 0, plain=plain)

        def rule(request, url=url, count=count, other=other, moment=moment):
            if changes_storage(request) and next(count) == moment:
                other += ranks(1).run(another_job, url, s3.options, overwrite, others_plain)

        proxy.rule = rule
        try:
            _, warnings = warnings_of(
                save_at, 0, 1, url, proxy.options, 1, plain=plain, overwrite=overwrite
            )
            assert all("stored twice" in warning for warning in warnings)
            ours = True
        except CheckpointStorageError as error:
            assert "job" in str(error) or "already holds" in str(error)
            ours = False
        if not other:
            break
        step = step_at(url, s3.options)
        assert marker_matches(s3, url) and (ours if step == 1 else other[0])
        assert overwrite or ours != other[0]
        outcomes.add((ours, step))
    assert outcomes >= {(True, 1), (False, 2)}


def test_a_job_that_begins_spares_a_save_that_is_being_committed(s3, proxy, url, ranks):
    def rule(request):
        if request.is_commit:
            ranks(1).run(begin_and_drop, url, s3.options)

    proxy.rule = rule
    save_at(0, 1, url, proxy.options, 1)
    assert step_at(url, s3.options) == 1 and is_tidy(s3, url)


def begin_and_drop(rank, url, options):
    def fail(job):
        raise RuntimeError("no further")

    strategy = TorchDistSaveShardedStrategy()
    strategy.write = fail
    with pytest.raises(CheckpointingException, match="no further"):
        save_at(0, 1, url, options, 2, strategy=strategy)


def test_a_key_that_cannot_be_deleted_is_reported(s3, proxy, url):
    [key] = [key for key in s3.keys(url) if key.endswith("/index")]
    error = f"<Error><Key>{url.split('/', 3)[3]}/{key}</Key><Code>AccessDenied</Code></Error>"

    def rule(request):
        if "delete" in request.query:
            return Reply(200, f"<DeleteResult>{error}</DeleteResult>")
        return DENIED if request.method == "DELETE" and request.path.endswith(key) else None

    proxy.rule = rule
    _, [warning] = warnings_of(save_at, 0, 1, url, proxy.options, 1)
    assert "left behind" in warning and "AccessDenied" in warning
    assert step_at(url, s3.options) == 1


def test_listing_uploads_may_be_forbidden(s3, proxy, url):
    proxy.rule = lambda r: DENIED if r.method == "GET" and "uploads" in r.query else None
    save_at(0, 1, url, proxy.options, 1, large=1)
    assert is_tidy(s3, url)


def retried(proxy):
    return max(Counter(request.path for request in proxy.requests).values()) > 2


CALLS = {
    "save": lambda url, options: save_at(0, 1, url, options, 0),
    "load": step_at,
    "check": lambda url, o: dist_ckpt.check_is_distributed_checkpoint(url, storage_options=o),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_fails_at_once(proxy, call):
    with pytest.raises(CheckpointStorageError, match=r"s3://absent/run.*NoSuchBucket"):
        CALLS[call]("s3://absent/run", proxy.options)
    assert not retried(proxy)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("wrong", "cause"), [("key", "InvalidAccessKeyId"), ("secret", "SignatureDoesNotMatch")]
)
def test_wrong_credentials_fail_at_once(s3, proxy, call, wrong, cause):
    if not s3.is_minio:  # moto takes any credentials.
        proxy.rule = lambda request: refusal(403, cause)
    with pytest.raises(CheckpointStorageError, match=cause):
        CALLS[call](s3.url(), proxy.options | {wrong: "not-this-one"})
    assert not retried(proxy)


def test_no_credentials_and_no_server_fail_at_once(s3):
    with pytest.raises(CheckpointStorageError, match="Unable to locate credentials"):
        save_at(0, 1, s3.url(), {"endpoint_url": s3.options["endpoint_url"]}, 0)
    with pytest.raises(CheckpointStorageError, match=r"Could not connect.*tried 3 times"):
        save_at(0, 1, s3.url(), s3.options_at(free_port()), 0)


@pytest.mark.parametrize("fate", [None, LOSE_REPLY, SLOW_DOWN], ids=str)
def test_a_large_metadata_file_is_uploaded_before_the_commit(
    s3, proxy, url, monkeypatch, short_pauses, fate
):
    monkeypatch.setattr(conditional, "_SMALL_METADATA_BYTES", 0)
    once = each_at_first(fate)
    proxy.rule = lambda request: once(request) if request.path.endswith("/.metadata") else None
    save_at(0, 1, url, proxy.options, 1)
    assert step_at(url, s3.options) == 1 and is_tidy(s3, url)
    assert not [key for key in s3.keys(url) if "draft" in key]
    puts = [r for r in proxy.requests if r.method == "PUT" and "checkpoint/.metadata" in r.path]
    assert puts and all(bool(r.headers["x-amz-copy-source"]) == fences(s3) for r in puts)
