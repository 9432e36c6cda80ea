"""The steps of several saves in any order: the location holds the last published one, whole."""

import hashlib
import os
import shutil
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dist_ckpt.commit import conditional
from dist_ckpt.commit.choice import transaction_type
from dist_ckpt.commit.garbage import FoldersInUse
from dist_ckpt.commit.record import (
    SMALL_COMMON_BYTES,
    Format,
    common_name,
    current_record,
    new_folder_name,
    save_folders,
)
from dist_ckpt.commit.rename import write_common
from dist_ckpt.errors import CheckpointingException, CheckpointStorageError
from dist_ckpt.runtime import runtime
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.storage.store import Checksum, ChildStore, Head, MissingFileError, Store, scatter

LARGE = SMALL_COMMON_BYTES + 1


class Mount(LocalStore):
    """It has neither rename nor links."""

    promote, link = Store.promote, Store.link


class Bucket(Store):
    """In memory, with conditional puts."""

    has_atomic_put, concurrency = True, 1

    def __init__(self, root):
        self.files, self.lock = {}, threading.Lock()

    def path(self, name=""):
        return f"bucket/{name}"

    @contextmanager
    def create(self, name, size_hint=0):
        pieces = []
        yield SimpleNamespace(write=lambda buffers, stable=False: pieces.extend(buffers))
        self.put(name, b"".join(pieces))

    def put(self, name, data, if_version=None):
        with self.lock:
            if if_version not in (None, self.files.get(name, Head(0, b"", "")).version):
                return False
            self.files[name] = Head(len(data), bytes(data), hashlib.sha1(data).hexdigest())
            return True

    def head(self, name, length):
        file = self.files.get(name)
        return file and file._replace(data=file.data[:length])

    def read_into(self, name, offset, buffers):
        if not (file := self.files.get(name)):
            raise MissingFileError(name)
        scatter([file.data[offset : offset + sum(map(len, buffers))]], buffers)

    def size(self, name):
        file = self.files.get(name)
        return file and file.size

    def list(self, folder=""):
        start = f"{folder}/".lstrip("/")
        names = (name[len(start) :] for name in [*self.files] if name.startswith(start))
        return sorted({name.partition("/")[0] for name in names})

    def delete(self, name):
        for key in [*self.files]:
            if f"{key}/".startswith(f"{name}/"):
                self.files.pop(key, None)


class Death(BaseException):
    pass


class Process(ChildStore):
    """One process's view of the location. Once it has died, nothing of it reaches the storage."""

    def __init__(self, store):
        super().__init__(store, "")
        self.in_use, self.calls_left = FoldersInUse(), float("inf")

    def _call(self, call):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise Death
        return call(self._store)

    def promote(self, draft, name):
        if isinstance(self._store, Mount):  # So that it can die between the steps of the copy.
            return Store.promote(self, draft, name)
        return super().promote(draft, name)


@dataclass(eq=False)
class Save:
    process: Process
    padding: int = 0
    as_item: bool = False  # Then there is no top common.pt.
    folder: str = field(default_factory=new_folder_name)
    may_be_displaced: bool = False

    def __post_init__(self):
        with mock.patch.object(runtime, "part", lambda kind: self.process.in_use):
            kind = transaction_type(self.process)
            self.transaction = kind(self.process, self.folder, overwrite=True, metrics={})
        self.steps = ["claim", "write", "prepare", "publish", "clean_up"]

    def content(self, name):
        return f"{name} of {self.folder}".encode() + bytes(self.padding)

    def advance(self, count=1):
        for _ in range(count):
            getattr(self, self.steps.pop(0))()

    def claim(self):
        self.transaction.claim()

    def write(self):
        def fill(file):
            file.write([self.content("common")])
            return Checksum.of([self.content("common")])

        own = self.process.child(self.folder)
        own.write_bytes("data", self.content("data"))
        self.common = write_common(own, fill, 0)

    def prepare(self):
        index, metadata = self.content("index"), self.content("metadata")
        item = self.common if self.as_item else None
        self.transaction.prepare(
            Format("toy", 1), index, self.common, metadata, list, common_item=item
        )

    def publish(self):
        self.transaction.publish()

    def clean_up(self):
        self.transaction.clean_up()
        self.transaction.end()


def assert_holds(store, save):
    record = current_record(store)
    assert (record and record.folder) == (save and save.folder)
    if save:
        for name in ("index", "data"):
            assert store.child(save.folder).read_bytes(name) == save.content(name)
        assert store.read_bytes(common_name(store, record)) == save.content("common")


class Location(RuleBasedStateMachine):
    def __init__(self, kind, parent):
        super().__init__()
        self.root = tempfile.mkdtemp(dir=parent)
        self.store = kind(self.root)
        self.processes = [Process(self.store), Process(self.store)]
        self.saves, self.published = [], None

    @precondition(lambda self: len(self.saves) < 4)
    @rule(
        process=st.integers(0, 1),
        padding=st.sampled_from([0, LARGE]),
        as_item=st.booleans(),
        steps=st.integers(1, 4),
    )
    def begin(self, process, padding, as_item, steps):
        as_item = as_item and not self.store.has_atomic_put
        self.saves.append(save := Save(self.processes[process], padding, as_item))
        for _ in range(steps):
            self.take_step(save)

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def go_on(self, data):
        self.take_step(self.pick(data))

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def give_up(self, data):
        save = self.pick(data)
        save.steps = ["clean_up"]
        self.take_step(save)

    @precondition(lambda self: self.saves)
    @rule(data=st.data(), calls=st.integers(0, 40))
    def die(self, data, calls):
        """Within the next step of one of the process's saves, or just after it."""
        save = self.pick(data)
        process, is_publishing = save.process, save.steps[0] == "publish"
        process.calls_left = calls
        with suppress(Death):
            self.take_step(save)
        record = current_record(self.store)
        if is_publishing and record and record.folder == save.folder:
            self.published = save
        self.saves = [other for other in self.saves if other.process is not process]
        self.processes[self.processes.index(process)] = Process(self.store)

    def pick(self, data):
        return self.saves[data.draw(st.integers(0, len(self.saves) - 1))]

    def take_step(self, save):
        step = save.steps[0]
        if step in ("claim", "publish"):
            for other in self.saves:
                other.may_be_displaced |= other.process is not save.process
        try:
            save.advance()
        except CheckpointingException:
            assert save.may_be_displaced and step != "clean_up"
            save.steps = ["clean_up"]
        else:
            if step == "publish":
                self.published = save
                top = self.store.size("common.pt") and self.store.read_bytes("common.pt")
                assert top == (None if save.as_item else save.content("common"))
                assert self.store.size("metadata.json")
        assert not save.transaction.warnings
        if not save.steps:
            self.saves.remove(save)

    @invariant()
    def holds_the_last_published_save(self):
        assert_holds(self.store, self.published)

    def teardown(self):
        (last := Save(Process(self.store))).advance(5)
        assert_holds(self.store, last)
        assert self.store.list() == [".metadata", "common.pt", "metadata.json", last.folder]
        shutil.rmtree(self.root)


@pytest.fixture(params=[LocalStore, Mount, Bucket], ids=["rename", "mount", "conditional"])
def kind(request, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only processes die here.
    monkeypatch.setattr(conditional, "_SMALL_METADATA_BYTES", SMALL_COMMON_BYTES)
    return request.param


def test_steps_of_several_saves_in_any_order(kind, tmp_path):
    quick = settings(max_examples=40, stateful_step_count=25)
    run_state_machine_as_test(lambda: Location(kind, tmp_path), settings=quick)


def test_clean_ups_in_reverse_order_leave_one_save(kind, path):
    process = Process(kind(path))
    saves = [Save(process) for _ in range(3)]
    for save in saves:
        save.advance(3)
    for save in saves:
        save.advance()
    for save in reversed(saves):
        save.advance()
    assert save_folders(process) == [saves[-1].folder]
    assert_holds(process, saves[-1])


def test_a_late_clean_up_spares_what_another_library_has_written_since(kind, path):
    store = Process(kind(path))
    for name in (".metadata", "__0_0.distcp"):
        store.write_bytes(name, b"theirs")
    (save := Save(store)).advance(2)
    save.transaction.prepare(Format("toy", 1), b"", save.common, b"", lambda: ["__0_0.distcp"])
    save.publish()
    store.delete(".metadata")
    store.write_bytes(".metadata", b"theirs again")
    save.clean_up()
    assert store.size("__0_0.distcp")


def test_a_late_clean_up_spares_the_save_that_a_failing_commit_restores(path):
    process = Process(LocalStore(path))
    first, second, third = (Save(process) for _ in range(3))
    for save in (first, second, third):
        save.advance(3)
    first.advance()
    second.advance()

    def promote(draft, name):
        if draft.endswith("draft-common.pt"):
            first.advance()
            raise CheckpointStorageError("the disk is full")
        Process.promote(process, draft, name)

    process.promote = promote
    with pytest.raises(CheckpointStorageError, match="full"):
        third.advance()
    assert_holds(process, second)


@pytest.mark.parametrize("as_item", [False, True])
def test_a_failed_commit_restores_the_top_common_file_or_its_absence(path, as_item):
    process = Process(LocalStore(path))
    (first := Save(process, as_item=as_item)).advance(5)
    before = {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}

    def promote(draft, name):
        if draft.endswith("draft-metadata.json"):
            raise CheckpointStorageError("the disk is full")
        Process.promote(process, draft, name)

    process.promote = promote
    with pytest.raises(CheckpointStorageError, match="full"):
        Save(process, as_item=not as_item).advance(4)
    assert_holds(process, first)
    assert {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()} == before


def test_a_failed_first_commit_is_invisible_before_its_clean_up(path):
    def promote(draft, name):
        if name == ".metadata":
            raise CheckpointStorageError("the disk is full")
        Process.promote(process, draft, name)

    process = Process(LocalStore(path))
    process.promote = promote
    with pytest.raises(CheckpointStorageError, match="full"):
        Save(process).advance(4)
    assert_holds(process, None)


@pytest.mark.parametrize("kind", [LocalStore, Bucket], indirect=True)
def test_publishing_moves_no_large_file_through_the_process(kind, path):
    process = Process(kind(path))
    Save(process, LARGE).advance(5)
    (save := Save(process, LARGE)).advance(3)
    with (
        mock.patch.object(process, "read_into", wraps=process.read_into) as read,
        mock.patch.object(process, "put", wraps=process.put) as put,
        mock.patch.object(process, "create") as create,
    ):
        save.advance()
    assert sum(len(buffer) for call in read.call_args_list for buffer in call.args[2]) < 4096
    assert sum(len(call.args[1]) for call in put.call_args_list) < 4096
    assert not create.called
    save.advance()
    assert set(process.list(save.folder)) <= {"common.pt", "data", "index"}
