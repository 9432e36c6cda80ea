"""An S3 server on loopback: MinIO if it is on PATH, or else moto's."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.ranks import free_port

KEY, SECRET = "test-access-key", "test-secret/key"
BUCKET = "checkpoints"


class S3Server:
    """`url(name)` is a fresh location, and `options` are its storage_options."""

    def __init__(self, directory):
        self.is_minio = shutil.which("minio") is not None
        self.port = free_port()
        self.options = self.options_at(self.port)
        self._numbers = itertools.count()
        if self.is_minio:
            command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
            command += ["--certs-dir", f"{directory}/certs", f"{directory}/data"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        environment = os.environ | {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._log = f"{directory}/server.log"
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.options["endpoint_url"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}),
        )

    @staticmethod
    def options_at(port):
        return {
            "endpoint_url": f"http://127.0.0.1:{port}",
            "key": KEY,
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def url(self, name="checkpoint"):
        return f"s3://{BUCKET}/{next(self._numbers)}/{name}"

    def keys(self, url):
        """The names of all objects below a location."""
        prefix = prefix_of(url)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [o["Key"].removeprefix(prefix) for page in pages for o in page.get("Contents", ())]

    def open_uploads(self, url):
        uploads = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix_of(url))]

    def __enter__(self):
        deadline = time.monotonic() + 90
        while True:
            try:
                self.client.create_bucket(Bucket=BUCKET)
                return self
            except (BotoCoreError, ClientError):
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.__exit__()
                    with open(self._log) as log:
                        raise RuntimeError(f"The S3 server did not start:\n{log.read()}") from None
                time.sleep(0.1)

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


def prefix_of(url):
    return url.partition(f"{BUCKET}/")[2] + "/"


def keep_away_from_aws():
    """A test that forgets its options finds no credentials, and only a closed port on loopback."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with S3Server(directory) as server:
        yield server
    shutil.rmtree(directory)
