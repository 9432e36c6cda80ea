"""Shared file systems as nfs(5) and fcntl(2) describe them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import dist_ckpt
from tests.support.helpers import data_files, save_step, stored_step


@contextmanager
def cached_as_missing(*paths, unreadable=None, refreshing=("listdir", "scandir")):
    """Like an NFS client, deny these names until their folder is opened. Gives those left."""
    missing = set(map(Path, paths))

    def looking_up(name, call):
        def look_up(path, *args, **kwargs):
            if isinstance(path, str | Path) and missing & {Path(path), *Path(path).parents}:
                raise FileNotFoundError(2, "No such file or directory", path)
            if name in ("listdir", "scandir") and str(path) == str(unreadable):
                raise PermissionError(13, "Permission denied", path)
            if name in refreshing:
                missing.difference_update([m for m in set(missing) if m.parent == Path(path)])
            return call(path, *args, **kwargs)

        return look_up

    names = ("stat", "lstat", "open", "listdir", "scandir")
    with mock.patch.multiple(os, **{name: looking_up(name, getattr(os, name)) for name in names}):
        yield missing


def save_and_load(rank, path, stale, unreadable):
    """Only a whole listing helps here, which a rank does while it waits for another's file."""
    names = stale if rank else ()
    with cached_as_missing(*names, unreadable=unreadable, refreshing=["listdir"]) as missing:
        save_step(rank, 2, path, 3, timeout=8)
    with cached_as_missing(*names, unreadable=unreadable, refreshing=["listdir"]):
        return dist_ckpt.load({}, path, timeout=8)["step"], missing


@pytest.mark.parametrize("stale", [["runs/a/step-3"], ["runs/a"], ["runs", "runs/a/step-3"]])
def test_a_rank_that_looked_before_the_folder_was_made(ranks, tmp_path, stale):
    path, stale = tmp_path / "runs/a/step-3", [tmp_path / name for name in stale]
    assert ranks(2).run(save_and_load, path, stale, tmp_path.parent) == [(3, set())] * 2


@pytest.mark.parametrize("stale", ["run", "run/step-1", "run/step-1/.metadata"])
def test_a_reader_that_looked_before_the_commit(tmp_path, stale):
    run = tmp_path / "run"
    save_step(0, 1, run / "step-1", 1)
    with cached_as_missing(tmp_path / stale):
        assert stored_step(run / "step-1") == 1
    with cached_as_missing(tmp_path / stale):
        assert [saved[:2] for saved in dist_ckpt.RunFolder(run).scan()] == [(1, "committed")]
    with cached_as_missing(tmp_path / stale), dist_ckpt.CheckpointManager(run) as manager:
        assert manager.restore({}) == 1


def test_a_deletion_reaches_a_file_that_seemed_missing(path):
    store = dist_ckpt.open_store(path)
    store.write_bytes("claim", b"")
    with cached_as_missing(path / "claim"):
        store.delete("claim")
    assert store.list() == []


# As Samba and the kernel's NFS server do for a client that caches a file.
HOLDER = """
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
descriptor = os.open(sys.argv[1], os.O_RDWR)
fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("leased", flush=True)
if signal.sigtimedwait([signal.SIGIO], 60):
    print("asked to let go")
"""


def test_a_file_under_a_lease_is_waited_for(path):
    save_step(0, 1, path, 5)
    command = [sys.executable, "-c", HOLDER, data_files(path)[0]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system has no leases")
        assert stored_step(path) == 5
        assert holder.stdout.read() == "asked to let go\n"
