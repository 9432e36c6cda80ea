"""Whatever happens to a save, the location holds the whole old state or the whole new one."""

import errno
import itertools
import os
import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointStorageError
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import same_bits
from tests.support.helpers import folders, whole
from tests.support.ranks import Ranks
from tests.support.s3_states import PLAIN_ROWS, save_at, step_at

ONE_THREAD = TorchDistSaveShardedStrategy(thread_count=1)
TOP_FILES = {".metadata", "common.pt", "metadata.json"}
either_common_state = pytest.mark.parametrize("plain", [0, PLAIN_ROWS], ids=["small", "large"])


def save_step(rank, size, path, step, plain=0, **options):
    save_at(rank, size, path, None, step, plain=plain, **options)


def stored_step(path):
    return step_at(path, None)


def is_stored_once(path):
    return len({file.stat().st_ino for file in path.rglob("*common.pt")}) == 1


def no_rename(*args, **kwargs):
    raise OSError(errno.ENOSYS, "no rename here")


def is_tidy(path):
    [folder] = folders(path)
    drafts = [name for name in os.listdir(folder) if name.startswith(("draft", "undo", "claim"))]
    return set(os.listdir(path)) == TOP_FILES | {folder.name} and not drafts


def megatron_would_see(path):
    """The step in common.pt, if the marker is there; it must be that of `.metadata` too."""
    if (path / "metadata.json").exists():
        return torch.load(path / "common.pt", weights_only=True)["step"]
    return None


def save_until_killed(path, step, moment, can_rename, plain):
    """Saves in a child that is killed at its `moment`-th change to storage. True if it finished."""
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    count = itertools.count()

    def fatal(name, real):
        def call(*args, **kwargs):
            if next(count) == moment:
                if name == "writev":
                    os.write(args[0], b"".join(args[1])[:-9])
                os.kill(os.getpid(), 9)
            return real(*args, **kwargs)

        return call

    try:
        if not can_rename:
            os.replace = no_rename
        for name in ("writev", "fsync", "replace", "unlink", "mkdir", "rmdir", "link"):
            setattr(os, name, fatal(name, getattr(os, name)))
        save_step(0, 1, path, step, plain, strategy=ONE_THREAD)
        os._exit(0)
    finally:
        os._exit(1)


def kill_at_every_moment(rank, root, can_rename, start, plain):
    seen = set()
    for moment in range(200):
        path = root / str(moment)
        if start != "empty":
            save_step(0, 1, path, 0, plain)
        if start == "from S3":
            (folders(path)[0] / "common.pt").unlink()
        finished = save_until_killed(path, 1, moment, can_rename, plain)
        step = stored_step(path) if dist_ckpt.check_is_distributed_checkpoint(path) else None
        if can_rename:
            assert megatron_would_see(path) in (None, step)
        seen.add(step)
        # A second crash, on top of what the first one left.
        save_until_killed(path, 2, (moment * 7) % 45, can_rename, plain)
        if step is not None:
            assert stored_step(path) in (step, 2)
        save_step(0, 1, path, 3, plain)
        assert stored_step(path) == 3 and is_tidy(path)
        if finished:
            assert step == 1
            return seen
    raise AssertionError("no save ever finished")


@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.parametrize(
    ("start", "plain"),
    [*itertools.product(["empty", "saved"], [0, PLAIN_ROWS]), ("from S3", PLAIN_ROWS)],
)
def test_a_kill_at_every_step(ranks, tmp_path, can_rename, start, plain):
    [seen] = ranks(1).run(kill_at_every_moment, tmp_path, can_rename, start, plain)
    assert seen == {None if start == "empty" else 0, 1}


def kill_while_replacing_dcp(rank, root, plain):
    for moment in range(200):
        path = root / str(moment)
        dcp.save({"w": torch.ones(3)}, checkpoint_id=path, no_dist=True)
        torch.save({"step": "theirs", "rows": torch.ones(plain, 1024)}, path / "common.pt")
        finished = save_until_killed(path, 1, moment, True, plain)
        if dist_ckpt.load_common_state_dict(path)["step"] == "theirs":
            assert same_bits(dist_ckpt.load_plain_tensors(path)["w"], torch.ones(3))
        else:
            assert stored_step(path) == 1
        save_step(0, 1, path, 2)
        assert is_tidy(path)
        if finished:
            return moment
    raise AssertionError("no save ever finished")


@either_common_state
def test_a_kill_at_every_step_of_replacing_a_foreign_checkpoint(ranks, tmp_path, plain):
    assert ranks(1).run(kill_while_replacing_dcp, tmp_path, plain)[0] > 20


def save_for_ever(rank, path, first):
    for step in itertools.count(first):
        save_step(rank, 2, path, step, PLAIN_ROWS * (step % 2))


def test_ranks_killed_at_random_moments(path):
    save_step(0, 1, path, 0)
    chance, step = random.Random(0), 0
    for _ in range(6):
        with Ranks(2) as world:
            world.start(save_for_ever, path, step + 1)
            before = folders(path)
            while folders(path) == before:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.1))
        assert stored_step(path) >= step
        step = stored_step(path)
    save_step(0, 1, path, 0)
    assert is_tidy(path)


def failing(name, moment, code):
    real, count, failed = getattr(os, name), itertools.count(), []

    def call(*args, **kwargs):
        if next(count) != moment:
            return real(*args, **kwargs)
        if name == "close":
            real(*args)
        failed.append(True)
        raise OSError(code, os.strerror(code))

    return mock.patch.object(os, name, call), failed


@pytest.mark.filterwarnings("ignore::dist_ckpt.CheckpointWarning")
@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.parametrize("name", ["writev", "fsync", "close", "mkdir", "unlink"])
@either_common_state
def test_a_failure_of_any_system_call_leaves_the_old_checkpoint(
    tmp_path, monkeypatch, name, can_rename, plain
):
    if not can_rename:
        monkeypatch.setattr(os, "replace", no_rename)
    fail_each_call(tmp_path, name, plain, is_linked=can_rename and plain > 0)


@pytest.mark.filterwarnings("ignore::dist_ckpt.CheckpointWarning")
@pytest.mark.parametrize("from_s3", [True, False])
@pytest.mark.parametrize("name", ["replace", "link", "fsync without links"])
def test_a_roll_back_restores_a_large_common_state(tmp_path, monkeypatch, name, from_s3):
    name, _, lacking = name.partition(" without ")
    if lacking:
        monkeypatch.setattr(os, "link", no_rename)
    fail_each_call(tmp_path, name, PLAIN_ROWS, is_linked=not lacking, from_s3=from_s3)


def fail_each_call(root, name, plain, is_linked, from_s3=False):
    raised = 0
    for moment in itertools.count():
        path = root / str(moment)
        save_step(0, 1, path, 0, plain)
        if from_s3:
            (folders(path)[0] / "common.pt").unlink()
        patch, failed = failing(name, moment, errno.ENOSPC)
        try:
            with patch:
                save_step(0, 1, path, 1, plain, strategy=ONE_THREAD)
            expected = 1
        except CheckpointStorageError as error:
            assert "No space left" in str(error) and str(path) in str(error)
            assert len(folders(path)) == 1
            expected, raised = 0, raised + 1
        assert stored_step(path) == megatron_would_see(path) == expected
        if is_linked and len(folders(path)) == 1 and name != "unlink":
            assert is_stored_once(path)
        if not failed:
            break
    assert raised


def save_on_a_full_disk(rank, path):
    with mock.patch.object(os, "writev", (lambda *_: 0) if rank else os.writev):
        save_step(rank, 2, path, 1)


def test_one_ranks_full_disk_fails_all(ranks, path):
    save_step(0, 1, path, 0)
    message = ranks(2).fail(CheckpointStorageError, save_on_a_full_disk, path)
    assert "rank 1" in message and "__1_" in message
    assert stored_step(path) == 0


def test_short_writes_and_reads_are_continued(path, monkeypatch):
    def first(buffers):
        return [memoryview(next(filter(len, buffers)))[:999]]

    writev, preadv = os.writev, os.preadv
    monkeypatch.setattr(os, "writev", lambda fd, buffers: writev(fd, first(buffers)))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, first(buffers), at))
    save_step(0, 1, path, 4)
    assert stored_step(path) == 4


@either_common_state
def test_data_and_folders_are_durable_before_the_commit(tmp_path, monkeypatch, plain):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: (events.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
    )
    monkeypatch.setattr(
        os, "replace", lambda old, new: (events.append((old, new)), replace(old, new))
    )
    path = tmp_path / "new" / "checkpoint"
    save_step(0, 1, path, 0, plain)
    [folder] = folders(path)
    commit = events.index((str(folder / "draft-.metadata"), str(path / ".metadata")))
    ready = folder / "draft-ready-.metadata"
    assert (str(ready), str(folder / "draft-.metadata")) in events[:commit]
    needed = {tmp_path, path.parent, path, folder, ready, *folder.iterdir()}
    needed.add(folder / "draft-common.pt")
    assert set(map(str, needed)) <= set(events[:commit])
    assert events[commit + 1] == events[-2] == str(path)


@either_common_state
def test_a_mount_without_rename_links_or_folder_sync(path, monkeypatch, plain):
    fsync = os.fsync

    def files_only(fd):
        if os.path.isdir(f"/proc/self/fd/{fd}"):
            raise OSError(errno.EINVAL, "not here")
        fsync(fd)

    for name in ("replace", "rename", "link", "symlink", "pwrite", "pwritev", "lseek", "ftruncate"):
        monkeypatch.setattr(os, name, no_rename)
    monkeypatch.setattr(os, "fsync", files_only)
    for step in range(2):
        save_step(0, 1, path, step, plain)
        assert stored_step(path) == megatron_would_see(path) == step
        assert is_tidy(path)


def save_amid_another_job(rank, path, moment, plain):
    """At our `moment`-th change to storage, a second process saves to the same place."""
    count, other = itertools.count(), []
    go, done = os.pipe(), os.pipe()
    child = os.fork()
    if not child:
        try:
            os.close(go[1])
            if os.read(go[0], 1):
                save_step(0, 1, path, 2, plain)
                os.write(done[1], b"!")
        finally:
            os._exit(0)
    os.close(done[1])

    def paused(real):
        def call(*args, **kwargs):
            if next(count) == moment:
                os.write(go[1], b"!")
                other.append(os.read(done[0], 1))
            return real(*args, **kwargs)

        return call

    names = ("writev", "replace", "unlink", "stat", "link")
    with mock.patch.multiple(os, **{name: paused(getattr(os, name)) for name in names}):
        try:
            save_step(0, 1, path, 1, plain, strategy=ONE_THREAD)
            succeeded = True
        except CheckpointingException:
            succeeded = False
    for descriptor in (*go, done[0]):
        os.close(descriptor)
    os.waitpid(child, 0)
    return succeeded, other


def interleave_two_jobs(rank, root, plain):
    outcomes = set()
    for moment in itertools.count():
        path = root / str(moment)
        save_step(0, 1, path, 0, plain)
        succeeded, other = save_amid_another_job(rank, path, moment, plain)
        if not other:
            return outcomes
        assert other == [b"!"], moment
        assert stored_step(path) in ((1, 2) if succeeded else (2,)), moment
        assert megatron_would_see(path) == stored_step(path), moment
        assert not plain or (path / "common.pt").stat().st_nlink > 1, moment
        outcomes.add((succeeded, stored_step(path)))
    return None


@either_common_state
def test_a_second_job_at_every_step_leaves_one_whole_checkpoint(ranks, tmp_path, plain):
    [outcomes] = ranks(1).run(interleave_two_jobs, tmp_path, plain)
    assert outcomes == {(True, 1), (True, 2), (False, 2)}


def test_two_threads_saving_to_one_location(path):
    def work(step):
        for _ in range(10):
            try:
                save_step(0, 1, path, step)
            except CheckpointingException as error:
                errors.append(error)

    errors = []
    threads = [threading.Thread(target=work, args=(step,)) for step in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) < 20
    assert stored_step(path) == megatron_would_see(path)


def test_overwrite_false(path):
    save_step(0, 1, path, 0, overwrite=False)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_step(0, 1, path, 1, overwrite=False)
    assert stored_step(path) == 0


def test_files_that_are_not_ours_are_never_touched(path):
    strangers = ["notes.txt", "save-old/data", "__0_0.distcp", "hf/config.json"]
    for name in strangers:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(name)
    for step in range(2):
        save_step(0, 1, path, step)
    dist_ckpt.remove_sharded_tensors(path, "rows")
    assert [(path / name).read_text() for name in strangers] == strangers


def test_another_programs_metadata_json_is_not_replaced(path):
    path.mkdir()
    (path / "metadata.json").write_text('{"dataset": "text"}')
    assert not dist_ckpt.check_is_distributed_checkpoint(path)
    with pytest.raises(dist_ckpt.CheckpointExistsError, match="belongs to no checkpoint"):
        dist_ckpt.save({}, path)
    assert os.listdir(path) == ["metadata.json"]


def test_a_file_in_the_directorys_place(path):
    path.write_text("mine")
    with pytest.raises(CheckpointStorageError, match=str(path)):
        dist_ckpt.save({}, path)
    assert path.read_text() == "mine"


def test_removing_keys_frees_their_space(path):
    state = {key: whole(key, torch.ones(100_000)) for key in ("model.w", "optimizer.m")}
    dist_ckpt.save(state, path)
    with pytest.warns(dist_ckpt.CheckpointWarning, match="nothing was removed"):
        dist_ckpt.remove_sharded_tensors(path, "adam")
    dist_ckpt.remove_sharded_tensors(path, "optimizer")
    assert list(dist_ckpt.load_plain_tensors(path)) == ["model.w"]
    assert sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) < 410_000
