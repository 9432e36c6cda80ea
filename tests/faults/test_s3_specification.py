"""S3 as Amazon specifies it: throttling, credentials, checksums, and the kinds of bucket."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

import dist_ckpt
from dist_ckpt import CheckpointManager, CheckpointNotFoundError, CheckpointStorageError
from dist_ckpt.storage import remote
from dist_ckpt.storage.s3 import client
from tests.support.helpers import warnings_of
from tests.support.s3 import BUCKET, KEY, SECRET, prefix_of
from tests.support.s3_amazon import ACCESS_POINTS, DIRECTORY_BUCKET, Amazon
from tests.support.s3_proxy import DENIED, FLIP_BIT, refusal
from tests.support.s3_states import (
    PLAIN_ROWS,
    common_copies,
    is_tidy,
    save_at,
    state_of,
    step_at,
)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)


def test_every_code_that_botocore_retries_is_retried(s3, proxy):
    codes = [
        *ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
        *TransientRetryableChecker._TRANSIENT_ERROR_CODES,
    ]
    store = dist_ckpt.open_store(s3.url(), proxy.options)
    for code in codes:
        fates = iter([refusal(400, code)] * 4)
        proxy.rule = lambda request, fates=fates: next(fates, None)
        store.write_bytes(code, b"x")
    assert store.list() == sorted(set(codes))


class Role(BaseHTTPRequestHandler):
    """Hands out an instance's or a container's credentials, once `server.failures` are used up."""

    def do_PUT(self):
        self.answer(200, "token")

    def do_GET(self):
        fields = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
        if self.path.endswith("/security-credentials/"):
            self.answer(200, "role")
        elif next(self.server.failures, None) is not None:
            self.answer(429, "")
        else:
            self.answer(200, json.dumps(fields | {"Expiration": "2999-01-01T00:00:00Z"}))

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def role():
    with ThreadingHTTPServer(("127.0.0.1", 0), Role) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def without_keys(s3):
    return {name: value for name, value in s3.options.items() if name not in ("key", "secret")}


def test_an_instance_role_that_is_throttled(s3, role, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", role.url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    url, role.failures = s3.url(), iter(range(2))
    save_at(0, 1, url, without_keys(s3), 0)
    # Later in the run the credentials are fetched anew, and are known to exist.
    monkeypatch.setattr(client, "_CLIENT_SECONDS", 0)
    role.failures = iter(range(6))
    save_at(0, 1, url, without_keys(s3), 1)
    assert step_at(url, s3.options) == 1 and not list(role.failures)


def test_a_container_role_that_is_throttled(s3, role, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.url)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    url, role.failures = s3.url(), iter(range(15))
    save_at(0, 1, url, without_keys(s3), 0)
    assert step_at(url, s3.options) == 0 and not list(role.failures)


def test_a_role_that_never_answers_fails_with_the_cause(s3, role, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.url)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    role.failures = itertools.count()
    with pytest.raises(CheckpointStorageError, match=r"container-role.*429.*tried \d+ times"):
        save_at(0, 1, s3.url(), without_keys(s3), 0, timeout=4)


@pytest.mark.parametrize("failure", ["exit 1", "expiry=2001"])
def test_a_credential_process_that_fails_at_first(s3, tmp_path, monkeypatch, failure):
    fields = {
        "Version": 1,
        "AccessKeyId": KEY,
        "SecretAccessKey": SECRET,
        "Expiration": "%s-01-01T00:00:00Z",
    }
    (tmp_path / "get").write_text(
        f"expiry=2999; echo >> {tmp_path}/calls\n"
        f"if [ $(wc -l < {tmp_path}/calls) -le 5 ]; then {failure}; fi\n"
        f"printf '{json.dumps(fields)}' $expiry\n"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/get\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    save_at(0, 1, url := s3.url(), without_keys(s3), 0)
    assert step_at(url, s3.options) == 0


def has_checksum(request):
    return any(n.lower().startswith(("content-md5", "x-amz-checksum-")) for n in request.headers)


def is_upload(request):
    return request.method == "PUT" and "x-amz-copy-source" not in request.headers


def needs_checksums(request):
    """Amazon's rule for a bucket with Object Lock."""
    is_refused = (is_upload(request) or "delete" in request.query) and not has_checksum(request)
    return refusal(400, "InvalidRequest") if is_refused else None


def train(run, options):
    """Puts, parts, copies and deletions. It leaves step-3, which holds the values of step 4."""
    with CheckpointManager(run, keep_last=1, persistent=False, storage_options=options) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_of(0, 1, step, large=step == 1, plain=PLAIN_ROWS), force=True)
    save_at(0, 1, f"{run}/step-3", options, 4, large=1, plain=PLAIN_ROWS)


ALGORITHMS = {
    "default": {},
    "md5": {"ChecksumAlgorithm": None},
    "crc32": {"ChecksumAlgorithm": "CRC32"},
    "sha256": {"ChecksumAlgorithm": "SHA256"},
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_in_a_bucket_with_object_lock(s3, proxy, algorithm):
    bucket, extra = f"locked-{algorithm}", ALGORITHMS[algorithm]
    s3.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    s3.client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    proxy.rule, options = needs_checksums, proxy.options | {"s3_additional_kwargs": extra}
    run = f"s3://{bucket}/run"
    assert not warnings_of(train, run, options)[1]
    kept = s3.client.list_objects_v2(Bucket=bucket)["Contents"]
    assert {entry["Key"].split("/")[1] for entry in kept} == {"step-3"}
    assert dist_ckpt.RunFolder(run, storage_options=options).latest_step() == 3
    assert step_at(f"{run}/step-3", options, large=1) == 4
    assert any("x-amz-copy-source" in request.headers for request in proxy.requests)
    # As the manual says, pruning has freed nothing.
    versions = s3.client.list_object_versions(Bucket=bucket, Prefix="run/step-1/")["Versions"]
    assert sum(version["Size"] for version in versions) > 8 << 20


@pytest.mark.parametrize(
    ("server", "algorithm", "header"),
    [
        ("MinIO", "default", "x-amz-checksum-crc32"),
        ("AmazonS3", "default", "x-amz-checksum-crc32"),
        ("Other", "default", "content-md5"),
        ("Other", "crc32", "x-amz-checksum-crc32"),
        ("MinIO", "md5", "content-md5"),
        ("MinIO", "sha256", "x-amz-checksum-sha256"),
    ],
)
def test_the_checksum_of_a_part_suits_the_server(s3, proxy, server, algorithm, header):
    if not s3.is_minio:
        pytest.skip("moto does not confirm an upload's algorithm")
    proxy.reply_headers = {"server": server}
    options = proxy.options | {"s3_additional_kwargs": ALGORITHMS[algorithm]}
    save_at(0, 1, url := s3.url(), options, 1, large=1)
    sent = {name.lower() for own in proxy.requests if own.is_part for name in own.headers}
    assert {name for name in sent if name.startswith(("content-md5", "x-amz-checksum-"))} == {
        header
    }
    assert step_at(url, s3.options, large=1) == 1


def test_parts_get_an_md5_if_the_server_does_not_confirm_the_crc(s3, proxy):
    proxy.reply_headers = {"server": "MinIO", "x-amz-checksum-algorithm": None}
    proxy.rule = lambda request: DENIED if request.is_part else None
    with pytest.raises(CheckpointStorageError, match="AccessDenied"):
        save_at(0, 1, s3.url(), proxy.options, 1, large=1)
    assert {"Content-MD5" in own.headers for own in proxy.requests if own.is_part} == {True}


@pytest.mark.parametrize("algorithm", ["default", "md5"])
def test_a_body_that_is_damaged_on_the_way_is_sent_again(s3, proxy, algorithm):
    if not s3.is_minio:
        pytest.skip("moto checks no digest")
    seen = set()

    def rule(request):
        identity = (request.path, str(request.query))
        if is_upload(request) and request.headers["Content-Length"] != "0" and identity not in seen:
            seen.add(identity)
            return FLIP_BIT
        return None

    proxy.rule = rule
    options = proxy.options | {"s3_additional_kwargs": ALGORITHMS[algorithm]}
    save_at(0, 1, url := s3.url(), options, 1, large=1)
    assert step_at(url, s3.options, large=1) == 1 and len(seen) > 4


@pytest.mark.parametrize("bucket", [*ACCESS_POINTS, DIRECTORY_BUCKET])
def test_another_kind_of_bucket(s3, bucket):
    run = s3.url("run@2")
    with Amazon(s3, bucket) as amazon:
        options, there = amazon.options, amazon.name_for(run)

        assert not warnings_of(train, there, options)[1]
        assert step_at(f"{there}/step-3", options, large=1) == 4
        assert dist_ckpt.open_store(there, options).list() == ["step-3"]
        assert dist_ckpt.open_store(f"s3://{bucket}", options).parent() is None
        with pytest.raises(CheckpointNotFoundError, match=f"{there}/absent"):
            step_at(f"{there}/absent", options)
    assert not amazon.refused
    assert is_tidy(s3, f"{run}/step-3")
    assert common_copies(s3, run) == (1 if s3.is_minio else 2)  # moto ignores a copy's condition.


def test_the_open_uploads_of_a_directory_bucket(s3):
    url = s3.url()
    for name in ["file", "file", "file-2", *(f"folder/{n}" for n in range(5))]:
        s3.client.create_multipart_upload(Bucket=BUCKET, Key=prefix_of(url) + name)
    with Amazon(s3, DIRECTORY_BUCKET) as amazon:
        store = dist_ckpt.open_store(amazon.name_for(url), amazon.options)
        store.abort_writes("file")
        store.delete("folder")
    assert s3.open_uploads(url) == [f"{prefix_of(url)}file-2"] and not amazon.refused


@pytest.mark.parametrize(
    "arn",
    [
        "arn:aws:s3::123456789012:accesspoint/alias.mrap",
        "arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-0123/accesspoint/runs",
    ],
)
def test_where_other_arns_end(arn):
    """No request is made. An ARN without a region looks like a chain of URLs."""
    assert dist_ckpt.RunFolder(f"s3://{arn}/run").location(1) == f"s3://{arn}/run/step-1"
    bucket = dist_ckpt.open_store(f"s3://{arn}/run").parent()
    assert bucket.path() == f"s3://{arn}" and bucket.parent() is None
