"""Whole checkpoints with odd content: no command crashes, and what one writes opens again."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import math
import pathlib
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dist_ckpt
from dist_ckpt import ShardedObject, tools
from tests.support.command import refused, run, run_json
from tests.support.helpers import whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HUGE = 10**5000
KEYS = [
    "",
    "..",
    "a." * 1500,
    "/a/../b/",
    "a\0\n\r\x1b[2J",
    "[/bold][red]{x}%b",
    "h.²." + "9" * 3000,
]
KEYS += ["o/shard_0_1", "common_state/shard_0_1", "dist_ckpt.leaves", "content_metadata"]
OTHER_KEYS = [1, -1, None, 1.5, math.nan, b"\xff", (1, "a"), frozenset({1}), torch.float32]
METRICS = {"nan": math.nan, "inf": -math.inf, "\udc80[/red]": 1.0}


class Odd(enum.Enum):
    HUGE = HUGE


def ones():
    return torch.ones(2)


def nested(depth, value, wrap=lambda value: {"k": value}):
    for _ in range(depth):
        value = wrap(value)
    return value


def loop():
    state = {"t": ones()}
    state["self"] = state
    return state


def an_object(key, value):
    return ShardedObject(key, value, (1,), (0,))


def of_every_dtype(make=lambda key, tensor: tensor, byte=1):
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    state = {}
    for dtype in sorted((dtype for dtype in dtypes if ".q" not in str(dtype)), key=str):
        for shape in [(), (2,)]:
            raw = torch.full((dtype.itemsize * math.prod(shape),), byte, dtype=torch.uint8)
            state[f"{dtype}.{len(shape)}"] = make(
                f"{dtype}.{len(shape)}", raw.view(dtype).view(shape)
            )
    return state


def of_odd_shapes(make=lambda key, tensor: tensor):
    shapes = [(), (0,), (3, 0), (0, 1 << 40), (1,), (1,) * 30, (1,) * 64]
    return {f"s{n}": make(f"s{n}", torch.ones(shape)) for n, shape in enumerate(shapes)}


def odd_values():
    return {
        "huge": [HUGE, -HUGE, 1 << 2400, {HUGE}, (HUGE,), range(HUGE), slice(HUGE), Odd.HUGE],
        "huge within": [argparse.Namespace(seed=HUGE), np.array([HUGE])],
        HUGE: {(HUGE,): {HUGE: 2}},
        "keys": dict.fromkeys([*OTHER_KEYS, *KEYS, "1", "x" * 5000, "\udc80", ones()], 1),
        "alike": {pathlib.PurePosixPath("a"): 1, "a": 2},
        "floats": [math.nan, math.inf, -0.0, complex(math.nan, 1)],
        "bytes": [b"", bytearray(), bytearray(b"a"), b"\xff" * 100],
        "text": ["\udc80", "[/red]", "\x1b"],
        "sets": [set(), {1, "a"}, frozenset({frozenset()})],
        "numbers": [decimal.Decimal("sNaN"), fractions.Fraction(1, 3), np.longdouble(1)],
        "times": [datetime.datetime.max, datetime.timedelta.min, np.datetime64("NaT")],
        "torch": [torch.Size([1]), torch.device("cuda:3"), torch.bfloat16, torch.Generator()],
        "arrays": [np.zeros(()), np.zeros((0, 2)), np.zeros(2, "U1,f4"), np.zeros(1, complex)],
        "others": [collections.Counter("aa"), collections.deque([ones()]), int],
        "args": argparse.Namespace(t=ones(), p=torch.nn.Parameter(ones())),
        "conj": torch.tensor([1j]).conj(),
        "empty": [{}, [], (), None],
    }


def deep_values():
    return {
        "dicts": nested(198, ones()),
        "lists": nested(198, pathlib.PurePosixPath("a"), lambda value: [value]),
        "namespaces": nested(95, 1, lambda value: argparse.Namespace(k=value)),
    }


def shard(key):
    return {"x": whole(key, ones())}


TORCH, SAFETENSORS = {"out.pt", "cast.pt"}, {"out.safetensors", "model"}
# Each state, with the outputs that cannot hold it.
PLAIN_STATES = {
    "values": (odd_values, ()),
    "deep values": (deep_values, ()),
    "keys": (lambda: {key: ones() for key in [*KEYS, *OTHER_KEYS]}, ()),
    "shapes": (of_odd_shapes, ()),
    "a huge key": (lambda: {HUGE: ones()}, TORCH),
    "a surrogate": (lambda: {"a\udc80": ones()}, SAFETENSORS),
    "surrogates in metadata": (lambda: {"content_metadata": {"a": "\udc80", "\udc80": "b"}}, ()),
    "DCP's metadata": (lambda: {"content_metadata": {"DCP_SHARDING_INFO": "x"}}, ()),
}
STATES = PLAIN_STATES | {
    "values of an object": (lambda: {"o": an_object("o", odd_values())}, ()),
    "deep deques": (lambda: {"in": nested(190, 1, lambda value: collections.deque([value]))}, ()),
    "a loop": (lambda: {"o": an_object("o", loop())}, ()),
    "keys of shards": (lambda: {n: whole(key, ones()) for n, key in enumerate(KEYS)}, ()),
    "keys of objects": (lambda: {n: an_object(key, [ones()]) for n, key in enumerate(KEYS)}, ()),
    "shapes of shards": (lambda: of_odd_shapes(whole), ()),
    "dtypes": (of_every_dtype, SAFETENSORS),
    "dtypes of shards": (lambda: of_every_dtype(whole), SAFETENSORS),
    "dtypes in an object": (lambda: {"o": an_object("o", of_every_dtype())}, ()),
    "a long key": (lambda: shard("x" * 5000), TORCH),
    "a long plain key": (lambda: {"x" * 5000: ones()}, TORCH),
    "two surrogates": (lambda: shard("\ud83d\ude00"), SAFETENSORS),
    "safetensors' own key": (lambda: shard("__metadata__"), SAFETENSORS),
    "keys that print alike": (lambda: {"in": {1: ones(), "1": 2 * ones()}}, TORCH),
    "a shard's key twice": (lambda: shard("a.b") | {"a": {"b": 2 * ones()}}, TORCH),
    "a shard's key for a value": (lambda: shard("a") | {"a": 1}, TORCH),
    "a key within an object": (
        lambda: shard("o/shard_0_1.t") | {"o": an_object("o", {"t": ones()})},
        TORCH,
    ),
}
WRITERS = {
    "out.pt": tools.convert,
    "cast.pt": partial(tools.convert, dtype="bf16"),
    "out.safetensors": tools.convert,
    "model": partial(tools.convert, to="safetensors", shard_size=1),
    "out.zarr": tools.convert,
    "copy": partial(tools.convert, exclude="spare"),
    "cut": partial(tools.reshard, shards=2),
}


def refusals_of_every_command(source, folder):
    run("inspect", source)
    run_json("inspect", source)
    for key in list(tools.inspect(source).tensors)[:3]:
        run("inspect", source, "--", key)
    run("verify", source, "--finite")
    run_json("diff", source, source)
    refusals = set()
    for name, write in WRITERS.items():
        out = folder / name
        try:
            write(source, out)
        except dist_ckpt.CheckpointingException as error:
            assert not isinstance(error, dist_ckpt.CheckpointCorruptError)
            assert not out.exists() and "'" in str(error)
            refusals.add(name)
            continue
        assert tools.verify(out).ok
        if name in TORCH:
            torch.load(out)
        for file in [out] if name == "out.safetensors" else out.glob("*.safetensors"):
            load_file(file)
        allowed = ("equal", "only in A") if name in SAFETENSORS else ("equal",)
        keys = tools.diff(source, out, exclude="spare").keys
        assert name == "cast.pt" or not [key for key in keys if keys[key].status not in allowed]
    return refusals


@pytest.mark.parametrize("name", STATES)
def test_every_command_on_a_checkpoint_of_ours(name, path, tmp_path):
    make, unfit = STATES[name]
    dist_ckpt.save(make() | {"w": whole("w", ones()), "spare": 0}, path, metrics=METRICS)
    assert refusals_of_every_command(path, tmp_path) == set(unfit)


@pytest.mark.parametrize("name", PLAIN_STATES)
def test_every_command_on_a_torch_save_file(name, path, tmp_path):
    make, unfit = STATES[name]
    torch.save(make() | {"w": ones(), "spare": 0}, path)
    assert refusals_of_every_command(path, tmp_path) == set(unfit)


def test_the_key_of_our_notes_cannot_pass_for_notes(path, tmp_path):
    torch.save({"dist_ckpt.notes": {"ties": {"a": "w"}}, "w": ones(), "spare": 0}, path)
    assert refusals_of_every_command(path, tmp_path) == {"out.zarr", "copy", "cut"}


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_two_surrogates_stay_apart_in_our_indexes(backend, path):
    key = "\ud83d\ude00"
    dist_ckpt.save(shard(key), path, backend, metrics={key: 1})
    opened = dist_ckpt.open_checkpoint(path)
    assert list(opened.tensors) == list(opened.metrics) == [key]


@pytest.mark.parametrize("shape", [(1,) * 65, (0, 1 << 50)])
def test_a_shape_beyond_the_readers_limits_is_not_committed(shape, path):
    with pytest.raises(dist_ckpt.CheckpointLayoutError, match="'w'"):
        dist_ckpt.save({"w": whole("w", torch.ones(shape))}, path)
    assert not dist_ckpt.check_is_distributed_checkpoint(path)


def test_diff_finds_a_difference_in_every_dtype_and_in_numbers_of_any_size(tmp_path):
    for byte in (0, 1):
        numbers = {
            "int": HUGE + byte,
            "range": range(HUGE + byte),
            "far": 1.7e308 * byte * (1 + 1j),
        }
        dist_ckpt.save(of_every_dtype(whole, byte) | numbers, tmp_path / str(byte))
    keys = run_json("diff", tmp_path / "0", tmp_path / "1", code=1)["keys"]
    same = {key for key, entry in keys.items() if entry["status"] != "different"}
    assert same == {"range.__class__"}


def test_what_torch_load_would_refuse_is_reported(path, tmp_path):
    dist_ckpt.save({"long": 1 << 2039, "short": -(1 << 2039) + 1}, path)
    [line] = tools.convert(path, tmp_path / "out.pt").left_out
    assert "int" in line and line.endswith("at long")
    assert torch.load(tmp_path / "out.pt") == {"long": hex(1 << 2039), "short": -(1 << 2039) + 1}


@pytest.mark.parametrize(
    "name", ["a.distcp", "a.bin.index.json", "shard-00001-model-00001-of-00001.safetensors"]
)
def test_a_file_name_that_readers_would_misread_is_refused(name, path, tmp_path):
    dist_ckpt.save(shard("w"), path)
    target = "safetensors" if name.endswith("safetensors") else "torch"
    assert name in refused("convert", path, tmp_path / name, "--to", target)


def test_a_safetensors_header_beyond_the_limit_is_refused(path, tmp_path):
    dist_ckpt.save(shard("w"), path, content_metadata={"text": "\0" * 17_000_000})
    assert "100.0 MB" in refused("convert", path, tmp_path / "out.safetensors")
