"""Small things that many tests need."""

import os
import warnings
from pathlib import Path

import pytest
import torch

import dist_ckpt
from dist_ckpt import ShardedTensor
from dist_ckpt.testing.samples import blank, matches, model_state, values

# In torch 2.7 gloo sums gradients where FSDP2 asks for their mean, and strided shards must be even.
needs_full_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 needs a newer torch")


def whole(key, data, **fields):
    return ShardedTensor.from_rank_offsets(key, data, **fields)


def part(key, shape, axis, rank, size, dtype=torch.float32, step=0, **fields):
    """Part `rank` of `size` of the sample tensor `key`."""
    data = values(key, shape, dtype, step).chunk(size, axis)[rank].contiguous()
    return ShardedTensor.from_rank_offsets(key, data, (axis, rank, size), **fields)


def loads_as(state, path, **options):
    return matches(dist_ckpt.load(blank(state), path, **options), state)


def save_step(rank, size, path, step, **options):
    return dist_ckpt.save(model_state(rank, size, step), path, **options)


def stored_step(path):
    """The step of the `model_state` at `path`, all of whose values must be that step's."""
    loaded = dist_ckpt.load(blank(model_state(0, 1)), path)
    assert matches(loaded, model_state(0, 1, loaded["step"]))
    return loaded["step"]


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, [str(w.message) for w in caught if w.category is dist_ckpt.CheckpointWarning]


def data_files(path):
    return sorted(Path(path).glob("save-*/*.distcp"))


def folders(path):
    return sorted(Path(path).glob("save-*"))


def flip(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 0x10
    file.write_bytes(content)


def memory_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def added_memory_mb(function):
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mb("VmRSS")
    function()
    return memory_mb("VmHWM") - before


def count_reads(monkeypatch):
    """The size of each read from storage from now on."""
    sizes, real = [], os.preadv

    def preadv(*args):
        sizes.append(real(*args))
        return sizes[-1]

    monkeypatch.setattr(os, "preadv", preadv)
    return sizes
