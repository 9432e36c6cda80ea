"""Every store has deadlines: the one that users open, and those behind each public call."""

import os
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import dist_ckpt
from dist_ckpt import CheckpointStorageError, CheckpointTimeoutError, dcp, tools
from dist_ckpt.strategies.safetensors import model_folder
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from tests.support.async_support import Gate, until
from tests.support.command import save_plain
from tests.support.helpers import added_memory_mb, whole

VALUES = torch.arange(6.0)
STORE_CALLS = {
    "size": lambda store: store.size("file"),
    "existing_size": lambda store: store.existing_size("file"),
    "list": lambda store: store.list(),
    "head": lambda store: store.head("file", 2),
    "read_bytes": lambda store: store.read_bytes("file"),
    "read_into": lambda store: store.read_into("file", 0, [memoryview(bytearray(2))]),
    "write_bytes": lambda store: store.write_bytes("new", b"x"),
    "link": lambda store: store.link("file", "new"),
    "promote": lambda store: store.promote("file", "new"),
    "delete": lambda store: store.delete("file"),
    "child": lambda store: store.child("below").list(),
    "parent": lambda store: store.parent().list(os.path.basename(store.path())),
}


@pytest.fixture
def stall(on_storage_call):
    """Makes the named system calls hang, by default all. Gives the function that ends that."""
    is_back, stuck = threading.Event(), []

    def hang(names, name):
        if (not names or name in names) and not is_back.is_set():
            stuck.append(threading.current_thread())
            is_back.wait(60)

    def release():
        is_back.set()
        for thread in stuck:
            thread.join()

    def start(*names):
        on_storage_call(lambda name: hang(names, name))
        return release

    yield start
    is_back.set()


def state(tensor=VALUES):
    return {"w": whole("w", tensor), "other": whole("other", torch.ones(2)), "plain": torch.ones(3)}


@pytest.mark.parametrize("name", STORE_CALLS)
def test_a_call_ends_at_its_deadline_and_the_store_works_afterwards(tmp_path, stall, name):
    (tmp_path / "file").write_bytes(b"abc")
    (tmp_path / "kept").write_bytes(b"kept")
    store, release = dist_ckpt.open_store(tmp_path, timeout=0.3), stall()
    with pytest.raises(CheckpointTimeoutError, match=r"did not answer for 0\.3 s"):
        STORE_CALLS[name](store)
    release()
    assert store.read_bytes("kept") == b"kept"


def test_a_read_that_was_given_up_never_reaches_the_callers_memory(tmp_path, stall):
    (tmp_path / "file").write_bytes(b"abc")
    store, buffers = dist_ckpt.open_store(tmp_path, timeout=0.3), [bytearray(1), bytearray(2)]
    release = stall("preadv")
    with pytest.raises(CheckpointTimeoutError):
        store.read_into("file", 0, list(map(memoryview, buffers)))
    release()
    assert buffers == [bytes(1), bytes(2)]
    store.read_into("file", 0, list(map(memoryview, buffers)))
    assert buffers == [b"a", b"bc"]


def test_a_busy_thread_does_not_keep_another_from_its_deadline(tmp_path, stall):
    (tmp_path / "file").write_bytes(b"abc")
    store, is_over = dist_ckpt.open_store(tmp_path, timeout=0.5), threading.Event()
    stall("preadv")

    def poll():
        while not is_over.wait(0.01):
            store.size("file")

    threading.Thread(target=poll).start()
    try:
        with pytest.raises(CheckpointTimeoutError):
            store.read_bytes("file")
    finally:
        is_over.set()


def test_a_file_that_cannot_be_made_raises_before_its_block(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    store = dist_ckpt.open_store(tmp_path)
    with pytest.raises(CheckpointStorageError, match="exists"), store.create("file"):
        pytest.fail("The block ran")
    assert store.read_bytes("file") == b"abc"


@pytest.mark.parametrize("place", ["disk", "memory"])
def test_a_file_takes_one_buffer_too_and_none_once_it_is_closed(tmp_path, place):
    store = dist_ckpt.open_store(tmp_path if place == "disk" else f"memory://{tmp_path}")
    with store.create("file") as file:
        file.write(b"\1\2")
        file.write([b"\3", memoryview(b"\4")])
    for _ in range(2):
        with pytest.raises(OSError, match="closed"):
            file.write([b"\5"])
    assert store.read_bytes("file") == b"\1\2\3\4"


def test_a_long_read_fills_its_buffers_with_little_other_memory(tmp_path):
    data = np.random.default_rng(0).bytes(100 << 20)
    (tmp_path / "file").write_bytes(data)
    store, buffers = dist_ckpt.open_store(tmp_path), [bytearray(b"x") * n for n in (5, 99 << 20)]
    assert added_memory_mb(lambda: store.read_into("file", 3, [*map(memoryview, buffers)])) < 30
    assert b"".join(buffers) == data[3 : 8 + (99 << 20)]
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match="missing"):
        store.read_into("absent", 0, [])


AT_EXIT = """
import atexit, sys
from dist_ckpt.storage.location import open_store
class Log:
    store = open_store(sys.argv[1])
    def __del__(self):
        self.store.write_bytes("destructor", self.store.read_bytes("handler"))
log = Log()
atexit.register(Log.store.write_bytes, "handler", b"abc")
"""


def test_a_store_works_while_the_interpreter_ends(tmp_path):
    subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], timeout=30, check=True)
    assert (tmp_path / "destructor").read_bytes() == b"abc"


def test_a_strategys_own_thread_cannot_write_once_its_save_was_given_up(path, tmp_path):
    gate, jobs, threads = Gate(tmp_path), [], []

    class Stuck(TorchDistSaveShardedStrategy):
        def write(self, job):
            jobs.append(job)
            threads.append(threading.current_thread())
            gate.wait()

    with pytest.raises(CheckpointTimeoutError):
        dist_ckpt.save(state(), path, Stuck(), timeout=0.5)
    gate.open()
    threads[0].join()
    with pytest.raises(CheckpointTimeoutError, match="abandoned"):
        jobs[0].store.write_bytes("late", b"x")
    assert not list(path.rglob("late"))


def test_a_model_folder_stays_whole_if_its_index_lands_late(tmp_path, monkeypatch):
    def convert(value, **options):
        save_plain(tmp_path / "in", {"a": VALUES + value, "b": VALUES - value})
        tools.convert(tmp_path / "in", tmp_path / "out", "safetensors", shard_size=1, **options)

    def late(store, name, content):
        on_its_way.append(partial(publish, store, name, content))
        raise CheckpointTimeoutError("The request may yet arrive")

    convert(1)
    publish, on_its_way = model_folder.publish_file, []
    with monkeypatch.context() as patch, pytest.raises(CheckpointTimeoutError):
        patch.setattr(model_folder, "publish_file", late)
        convert(2, overwrite=True)
    assert torch.equal(dist_ckpt.load_plain_tensors(tmp_path / "out")["a"], VALUES + 1)
    on_its_way.pop()()
    assert torch.equal(dist_ckpt.load_plain_tensors(tmp_path / "out")["a"], VALUES + 2)
    convert(3, overwrite=True)
    assert len(os.listdir(tmp_path / "out")) == 3


def test_the_address_of_a_child_opens_that_child(tmp_path):
    child = dist_ckpt.open_store(tmp_path).child("a").child("b")
    child.write_bytes("file", b"abc")
    assert dist_ckpt.open_store(child.address()).read_bytes("file") == b"abc"
    assert child.parent().list() == ["b"]


def test_an_opened_checkpoint_reads_again_once_the_storage_answers(path, stall):
    dist_ckpt.save(state(), path)
    opened, release = dist_ckpt.open_checkpoint(path, timeout=0.5), stall("preadv")
    for read in (lambda: opened.read_tensor("w"), lambda: opened.store.read_bytes(".metadata")):
        with pytest.raises(CheckpointTimeoutError, match="did not answer"):
            read()
    with pytest.raises(CheckpointTimeoutError, match="abandoned"):  # At once, while it is stuck.
        opened.read_tensor("other")
    release()

    def reads_again():
        try:
            return torch.equal(opened.read_tensor("w"), VALUES)
        except CheckpointTimeoutError:
            return False

    until(reads_again, 10)


def manage(root, **options):
    with dist_ckpt.CheckpointManager(root / "run", keep_last=2, **options) as manager:
        for step in (1, 2, 3):
            manager.save(step, state())
        manager.rollback(2)
        assert manager.restore(state(torch.zeros(6))) == 2


OPERATIONS = {
    "save": lambda root: dist_ckpt.save(state(), root / "saved", verify_integrity=True),
    "async_save": lambda root: dist_ckpt.async_save(
        state(), root / "new", persistent=False
    ).result(),
    "load": lambda root: dist_ckpt.load(state(torch.zeros(6)), root / "saved", ranks_at_once=1),
    "check": lambda root: dist_ckpt.check_is_distributed_checkpoint(root / "saved"),
    "common": lambda root: dist_ckpt.load_common_state_dict(root / "saved"),
    "plain": lambda root: dist_ckpt.load_plain_tensors(root / "saved", common_tensors=True),
    "files": lambda root: dist_ckpt.open_checkpoint(root / "saved").store.list(),
    "remove": lambda root: dist_ckpt.remove_sharded_tensors(root / "saved", "other"),
    "others": lambda root: dist_ckpt.RunFolder(root).other_checkpoints(),
    "manager": lambda root: manage(root, asynchronous=False),
    "local tier": lambda root: manage(root, persistent=False, local_dir=root / "local"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_callers_thread_never_touches_the_storage(name, tmp_path, on_storage_call):
    dist_ckpt.save(state(), tmp_path / "saved")
    threads = set()
    on_storage_call(lambda _: threads.add(threading.current_thread()))
    OPERATIONS[name](tmp_path)
    assert threads and threading.current_thread() not in threads


def test_a_dcp_save_gives_its_metadata_while_its_clean_up_is_stuck(path, monkeypatch):
    dcp.save({"w": VALUES}, checkpoint_id=path)
    is_back = threading.Event()
    monkeypatch.setattr(dcp.arguments, "rank_options", lambda _: {"timeout": 0.5})
    monkeypatch.setattr(shutil, "rmtree", lambda _: is_back.wait(60))
    try:
        assert list(dcp.save({"v": VALUES}, checkpoint_id=path).state_dict_metadata) == ["v"]
    finally:
        is_back.set()
