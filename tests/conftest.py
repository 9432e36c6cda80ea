import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.async_support import EARLIER_BUFFERS, buffers
from tests.support.ranks import Ranks
from tests.support.s3 import keep_away_from_aws, s3  # noqa: F401
from tests.support.s3_proxy import proxy  # noqa: F401

keep_away_from_aws()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a running world of n ranks, shared with other tests."""
    worlds = {}

    def world(size):
        if size in worlds and not worlds[size].usable:
            worlds.pop(size).close()
        if size not in worlds:
            worlds[size] = Ranks(size)
        return worlds[size]

    yield world
    for running in worlds.values():
        running.close()


@pytest.fixture(autouse=True)
def _count_only_own_buffers():
    EARLIER_BUFFERS.update(buffers())


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes. It does not exist yet."""
    return tmp_path / "checkpoint"


STORAGE_CALLS = (
    "stat",
    "lstat",
    "listdir",
    "open",
    "preadv",
    "writev",
    "fsync",
    "replace",
    "unlink",
)


@pytest.fixture
def on_storage_call(monkeypatch, tmp_path):
    """Takes a function to run before each system call on the test's files."""

    def install(hook):
        def hooked(name, real):
            def call(target, *args, **kwargs):
                if isinstance(target, int) or str(tmp_path) in str(target):
                    hook(name)
                return real(target, *args, **kwargs)

            return call

        for name in STORAGE_CALLS:
            monkeypatch.setattr(os, name, hooked(name, getattr(os, name)))

    return install
