"""Whichever call to the storage never returns, a command ends after its timeout."""

import os
import threading
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from dist_ckpt import CheckpointTimeoutError, tools
from tests.support.command import fixture, refused, save_plain

OPERATIONS = {
    "inspect": lambda root, **options: tools.inspect(root / "run", **options),
    "verify": lambda root, **options: tools.verify(root / "run", **options),
    "diff": lambda root, **options: tools.diff(root / "run", root / "model", **options),
    "torch": lambda root, **options: tools.convert(root / "run", root / "out.pt", **options),
    "model": lambda root, **options: tools.convert(
        root / "model", root / "out", "safetensors", shard_size=1, **options
    ),
    "zarr": lambda root, **options: tools.convert(root / "model", root / "out.zarr", **options),
    "reshard": lambda root, **options: tools.reshard(
        root / "run", root / "out", layout=root / "layout.toml", **options
    ),
}


def make_sources(root):
    tensors = {"a": torch.ones(4), "b": torch.ones(2)}
    save_plain(root / "run" / "step-1", tensors)
    (root / "model").mkdir()
    save_file(tensors, root / "model" / "model.safetensors")
    (root / "model" / "config.json").write_text("{}")
    (root / "layout.toml").write_text('[parallel]\ntp = 2\n[axes]\n"*" = { tp = 0 }')
    return root


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_callers_thread_never_touches_the_storage(name, tmp_path, on_storage_call):
    make_sources(tmp_path)
    threads = set()
    on_storage_call(lambda _: threads.add(threading.current_thread()))
    OPERATIONS[name](tmp_path)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("name", OPERATIONS)
def test_storage_that_stalls_early_or_late_ends_an_operation(name, tmp_path, on_storage_call):
    roots = [make_sources(tmp_path / str(number)) for number in range(6)]
    released, calls, first_stalled = threading.Event(), count(), float("inf")
    on_storage_call(lambda _: next(calls) >= first_stalled and released.wait())
    OPERATIONS[name](roots.pop())
    total = next(calls)
    try:
        for number, root in enumerate(roots):
            calls, first_stalled = count(), total * number // 6
            with pytest.raises(CheckpointTimeoutError):
                OPERATIONS[name](root, timeout=0.1)
    finally:
        released.set()


@pytest.mark.parametrize("stalled", ["writev", "fsync"])
def test_a_file_that_was_given_up_never_appears(stalled, tmp_path, on_storage_call):
    make_sources(tmp_path)
    released, waiting = threading.Event(), []

    def stall(name):
        if name == stalled and not waiting:
            waiting.append(threading.current_thread())
            released.wait()

    on_storage_call(stall)
    line = refused("convert", tmp_path / "run", tmp_path / "out.pt", "--timeout", 1, code=5)
    released.set()
    waiting[0].join()
    assert "did not answer for 1 s" in line
    assert sorted(os.listdir(tmp_path)) == ["layout.toml", "model", "run"]


@pytest.mark.parametrize("command", ["inspect", "verify", "diff"])
def test_the_reading_commands_take_a_timeout(command, tmp_path, on_storage_call):
    released, sources = threading.Event(), [tmp_path, tmp_path][: 1 + (command == "diff")]
    on_storage_call(lambda _: released.wait())
    try:
        assert "0.1 s" in refused(command, *sources, "--timeout", 0.1, code=5)
    finally:
        released.set()
    assert "positive" in refused(command, *sources, "--timeout", 0)


def test_megatrons_zarr_chunks_are_looked_at_under_the_timeout(monkeypatch):
    source, threads, stat = fixture("mcore_0_8_zarr_tp2pp2"), set(), os.stat

    def watched(target, **options):
        if str(source) in str(target):
            threads.add(threading.current_thread())
        return stat(target, **options)

    monkeypatch.setattr(os, "stat", watched)
    assert tools.inspect(source).complete
    assert threads and threading.current_thread() not in threads
