"""Mutated files give a clear error or the right values: no crash, hang or huge allocation."""

import argparse
import json
import pickle
import shutil
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointWarning, ShardedObject
from tests.interop.test_foreign_files import save_deflated, save_indexed, save_legacy
from tests.interop.test_foreign_fixtures import checkpoint
from tests.support.helpers import added_memory_mb, whole
from tests.support.megatron_ranks import exact, values

TENSORS = {"a": values("a", (4, 3)), "b": values("b", (5,), torch.bfloat16)}
STATE = {
    "model": TENSORS | {"view": TENSORS["a"].T[1:]},
    "args": argparse.Namespace(stats=np.arange(3), names={"x"}, raw=b"\1", mask=torch.ones(2)),
    "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
}
NUMBERS = [0, 1, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1]
ABSURD = [None, True, -1, 0, 1.5, 1 << 40, 1 << 70, "", "../x", "F64", [], [[]], [1 << 30] * 3, {}]


def read_all(location):
    """Everything that the commands and `load` would read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        opened = dist_ckpt.open_checkpoint(location)
        opened.files()
        opened.cover_faults()
        opened.audit()
        objects = {key: opened.read_object(key) for key in opened.object_keys}
        return dist_ckpt.load_plain_tensors(location), opened.read_common(), objects


# Mutations


@st.composite
def changed_bytes(draw, data):
    data, random = bytearray(data), draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at, count = random.randrange(len(data) or 1), random.choice([1, 2, 4, 8])
        kind = random.choice(["flip", "flip", "byte", "number", "cut", "drop", "repeat"])
        if kind == "flip" and data:
            data[at] ^= 1 << random.randrange(8)
        elif kind == "byte":
            data[at : at + 1] = random.randbytes(1)
        elif kind == "number":
            data[at : at + count] = random.choice(NUMBERS).to_bytes(8, "little")[:count]
        elif kind == "cut" and random.random() < 0.3:
            del data[at:]
        elif kind == "drop":
            del data[at : at + count]
        else:
            data[at:at] = data[at : at + count]
    return bytes(data)


@st.composite
def changed_json(draw, text):
    """Mostly still JSON, with one value that is absurd or gone."""
    random = draw(st.randoms(use_true_random=True))
    if random.random() < 0.25:
        return draw(changed_bytes(text))
    places, root = [], json.loads(text)
    nodes = [root]
    for node in nodes:
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            places.append((node, step))
            nodes += [child] if isinstance(child, dict | list) else []
    node, step = random.choice(places)
    node[step] = random.choice(ABSURD)
    if random.random() < 0.1:
        del node[step]
    return json.dumps(root).encode()


def any_bytes(draw, file):
    file.write_bytes(draw(changed_bytes(file.read_bytes())))


def any_json(draw, file):
    file.write_bytes(draw(changed_json(file.read_bytes())))


def the_header(draw, file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = draw(changed_json(data[8:end]))
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def the_pickle(draw, file):
    """With a checksum that fits, as are the next two, so that the damage reaches the parser."""
    with zipfile.ZipFile(BytesIO(file.read_bytes())) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, draw(changed_bytes(data)) if name.endswith(".pkl") else data)


def rewrite_record(file, change):
    data = file.read_bytes()
    start = len(data) - 16 - int.from_bytes(data[-16:-12], "little")
    text = change(data[start:-16])
    footer = struct.pack("<II", len(text), zlib.crc32(text)) + data[-8:]
    file.write_bytes(data[:start] + text + footer)


def the_record(draw, file):
    rewrite_record(file, lambda text: draw(changed_json(text)))


def the_index(draw, file):
    data = file.read_bytes()
    end = 16 + int.from_bytes(data[:8], "little")
    if draw(st.booleans()):
        text = draw(changed_json(data[16:end]))
        data = len(text).to_bytes(8, "little") + data[8:16] + text + data[end:]
    else:
        data = data[:end] + draw(changed_bytes(data[end:]))
    file.write_bytes(data)
    checksum = {"index": [len(data), zlib.crc32(data)]}
    rewrite_record(
        file.parents[1] / ".metadata", lambda text: json.dumps(json.loads(text) | checksum).encode()
    )


# Subjects


def ours(path):
    leaves = {key: whole(key, tensor) for key, tensor in TENSORS.items()}
    dist_ckpt.save(leaves | {"rng": ShardedObject("rng", [3], (1,), (0,)), "step": 1}, path)


def fixture(name):
    return lambda path: shutil.copytree(checkpoint(name), path)


def in_folder(write, state, name):
    def make(path):
        path.mkdir()
        write(state, path / name)

    return make


def indexed(path):
    save_indexed(path, [{key: tensor} for key, tensor in TENSORS.items()], "safetensors")


def all_the_same(loaded, original, file):
    assert exact(loaded) == exact(original)


def the_same_tensors(loaded, original, file):
    """Where names have no checksum, one may change or go; but a value must not."""
    shared = loaded[0].keys() & original[0].keys()
    assert all(exact(loaded[0][key]) == exact(original[0][key]) for key in shared)


def as_the_library_reads_it(loaded, original, file):
    assert exact(loaded[0]) == exact(load_file(file))


def of_a_sane_size(loaded, original, file):
    """The mutated file may be the sound file of other values."""
    assert sum(tensor.nbytes for tensor in loaded[0].values()) < 1 << 20


class Subject(NamedTuple):
    make: Callable
    pattern: str
    mutate: Callable
    check: Callable


SAFETENSORS = in_folder(save_file, TENSORS, "model.safetensors")
ZIP, DEFLATED, LEGACY = (
    in_folder(write, STATE, "pytorch_model.bin")
    for write in (torch.save, save_deflated, save_legacy)
)
PER_RANK, ZSTD = fixture("dcp_2_13_per_rank_metadata"), fixture("dcp_2_13_zstd")
FLAT = fixture("mcore_0_15_torch_dist_flat")
SUBJECTS = {
    "our files": Subject(ours, "**/*", any_bytes, all_the_same),
    "our marker": Subject(ours, "metadata.json", any_json, all_the_same),
    "our record": Subject(ours, ".metadata", the_record, all_the_same),
    "our index": Subject(ours, "*/index", the_index, of_a_sane_size),
    "dcp metadata": Subject(PER_RANK, "*.metadata", any_bytes, the_same_tensors),
    "dcp items": Subject(PER_RANK, "*.distcp", any_bytes, all_the_same),
    "zstd items": Subject(ZSTD, "*.distcp", any_bytes, all_the_same),
    "megatron metadata": Subject(FLAT, ".metadata", any_bytes, of_a_sane_size),
    "integrity.json": Subject(
        fixture("mcore_0_21_torch_dist_tp2pp2"), "integrity.json", any_json, the_same_tensors
    ),
    "safetensors": Subject(SAFETENSORS, "*", any_bytes, as_the_library_reads_it),
    "safetensors header": Subject(SAFETENSORS, "*", the_header, as_the_library_reads_it),
    "shard header": Subject(fixture("dcp_2_13_hf_sharded"), "*", the_header, the_same_tensors),
    "weight map": Subject(indexed, "*.json", any_json, the_same_tensors),
    "torch.save": Subject(ZIP, "*", any_bytes, all_the_same),
    "torch.save deflated": Subject(DEFLATED, "*", any_bytes, all_the_same),
    "torch.save pickle": Subject(ZIP, "*", the_pickle, of_a_sane_size),
    "torch.save legacy": Subject(LEGACY, "*", any_bytes, of_a_sane_size),
}


def fuzz(subject, path, examples):
    """Returns how many of the mutated checkpoints were refused."""
    subject.make(path)
    original, refusals = read_all(path), []
    saved = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    files = sorted(file for file in path.glob(subject.pattern) if file.is_file())

    @settings(max_examples=examples)
    @given(st.data())
    def attempt(data):
        file = data.draw(st.sampled_from(files))
        try:
            subject.mutate(data.draw, file)
            subject.check(read_all(path), original, file)
        except CheckpointingException as error:
            assert "MemoryError" not in str(error) and "RecursionError" not in str(error)
            assert len(str(error)) < 2000
            refusals.append(error)
        finally:
            for changed in {file, path / ".metadata"} & saved.keys():
                changed.write_bytes(saved[changed])

    assert added_memory_mb(attempt) < 200
    return len(refusals)


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_mutated_file_gives_a_clear_error_or_the_right_values(name, path):
    assert fuzz(SUBJECTS[name], path, 10 if name.startswith(("megatron", "integrity")) else 30)


# Limits


def refusal(location):
    errors = []

    def read():
        with pytest.raises(dist_ckpt.CheckpointCorruptError) as caught:
            read_all(location)
        errors.append(str(caught.value))

    assert added_memory_mb(read) < 200
    assert "MemoryError" not in errors[0] and "RecursionError" not in errors[0]
    return errors[0]


def calls(module, name, args):
    return f"c{module}\n{name}\n".encode() + pickle.dumps(args, 2)[2:-1] + b"R"


DEEP_TUPLE = b"N" + b"\x85" * 300_000
DOUBLED_TUPLE = b"N\x85" + b"q\0h\0\x86" * 100
ENDLESS_CALL = b"cbuiltins\nslice\n" + calls("builtins", "range", (1 << 60,))
BOMBS = {
    "deep lists": b"]" * 5000 + b"a" * 4999,
    "deep key": b"}" + DEEP_TUPLE + b"Ns",
    "doubled key": b"}" + DOUBLED_TUPLE + b"Ns",
    "doubled member": b"\x8f(" + DOUBLED_TUPLE + b"\x90" + b"0\xff",
    "far memo": b"Nr\xff\xff\xff\x7f\xff",
    "long bytes": b"\x8e" + (1 << 40).to_bytes(8, "little"),
    "long bytearray": b"\x96" + (1 << 30).to_bytes(8, "little"),
    "huge exponent": calls("fractions", "Fraction", ("1e999999999",)),
    "missing objects": pickle.dumps(np.array([None]), 2)[2:-1].replace(b"K\1\x85", b"M\0\x70\x85"),
    "false pointers": pickle.dumps(np.ones(3), 2)[2:-1].replace(b"\xffK\0t", b"\xffK\1t"),
    "endless arguments": ENDLESS_CALL + b"R",
    "endless with keywords": ENDLESS_CALL + b"}\x92",
    "printed": b"cbuiltins\nstr\n]q\0" + b"0](h\0h\0eq\0" * 100 + b"\x85R",
}


@pytest.mark.parametrize("body", BOMBS.values(), ids=BOMBS)
def test_pickles_that_would_exhaust_the_stack_the_memory_or_the_time_are_refused(body, path):
    pickled = b"\x80\x04" + body + b"."
    path.mkdir()
    with zipfile.ZipFile(path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickled)
    assert "a.pt" in refusal(path / "a.pt")
    (path / ".metadata").write_bytes(pickled)
    assert ".metadata" in refusal(path)


def nested(depth, value):
    for _ in range(depth):
        value = {"k": value}
    return value


def test_nesting_up_to_the_limit_loads_and_deeper_nesting_is_refused_by_save_too(path):
    dist_ckpt.save(nested(190, 1), path)
    assert dist_ckpt.load({}, path) == nested(190, 1)
    with pytest.raises(CheckpointingException, match="200 deep"):
        dist_ckpt.save(nested(210, 1), path)
    torch.save(nested(190, torch.ones(1)), path / "a.pt")
    assert read_all(path / "a.pt")[0].keys() == {".".join("k" * 190)}
    torch.save(nested(210, torch.ones(1)), path / "a.pt")
    assert "200 deep" in refusal(path / "a.pt")


def test_a_torch_save_file_cannot_multiply_its_tensors(path):
    doubled = [torch.ones(1)]
    for _ in range(60):
        doubled = [doubled, doubled]
    loop = {"w": torch.ones(1)}
    loop["self"] = loop
    for state, reason in [
        (doubled, "absurdly often"),
        (loop, "contains itself"),
        ({"k" * 5000: torch.ones(1)}, "longer than"),
        (torch.ones(1).expand(1 << 20, 1 << 20), "expands"),
    ]:
        torch.save(state, path)
        assert reason in refusal(path)


def test_numpys_rarer_arrays_pass_the_guards(path):
    pair = [("name", "U3"), ("xy", ">f4", (2,)), ("any", "O")]
    arrays = [
        *(np.zeros(2, pair), np.zeros(2, np.dtype(pair[:2], align=True)), np.zeros((), "M8[s]")),
        *(np.array([["ab", None]]), np.array(["abc"]), np.array([b"ab"]), np.zeros(1, "V5")),
    ]
    dist_ckpt.save({"arrays": arrays}, path)
    loaded = dist_ckpt.load({}, path)["arrays"]
    assert list(map(repr, loaded)) == list(map(repr, arrays))


def test_plain_values_may_contain_themselves(path):
    loop = []
    loop.append(loop)
    torch.save({"loop": loop, "w": torch.ones(1)}, path)
    loaded = dist_ckpt.load_common_state_dict(path)["loop"]
    assert loaded[0] is loaded


@pytest.mark.parametrize(
    ("make", "pattern", "reason"),
    [
        (ZSTD, ".metadata", "limit"),
        (PER_RANK, "__1.metadata", "limit"),
        (indexed, "*.json", "limit"),
        (ours, "*/index", "checksum"),
        (SAFETENSORS, "*", "header describes"),
    ],
)
def test_a_huge_metadata_file_is_refused_unread(make, pattern, reason, path):
    make(path)
    [file] = path.glob(pattern)
    with file.open("r+b") as opened:
        opened.truncate(3 << 30)  # Sparse.
    assert reason in refusal(path)
    file.unlink()


def test_absurd_safetensors_headers_are_refused(path):
    entry = '{"dtype": "U8", "shape": %s, "data_offsets": [0, 0]}'
    for header, reason in [
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
        (f'{{"a": {entry % [0]}, "a": {entry % [0]}}}', "repeats"),
        (f'{{"a": {entry % ([0] * 65)}}}', "at most 64"),
        (f'{{"a": {entry % [0, 1 << 40, 1 << 40]}}}', "limit"),
    ]:
        path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
        assert reason in refusal(path)
    path.write_bytes((1 << 31).to_bytes(8, "little") + b"{")
    assert "100000000" in refusal(path)
