"""A field of the wrong type, under checksums that fit, is damage or does not matter."""

import json
import os
import pickle
import pickletools
import random
import shutil
import struct
import zipfile
import zlib
from io import BytesIO

import pytest
import torch

import dist_ckpt
from dist_ckpt import CheckpointCorruptError, ShardedObject
from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy
from dist_ckpt.testing.samples import slabs
from tests.interop.test_foreign_ranks import WHOLE, write_placements
from tests.support.megatron_ranks import exact
from tests.unit import test_parsers as parsers
from tests.unit.test_parsers import TENSORS, fixture, read_all, rewrite_record

WRONG = [None, True, False, 0, 1, 0.0, 1.0, "", "1", [], [1], ["a"], {}, {"a": 1}]
# Where there are more mutations than this, a seeded sample is tried.
MOST = int(os.environ.get("DIST_CKPT_MUTATIONS", 100))


def json_mutations(text):
    root = json.loads(text)
    nodes = [((), root)]
    for where, node in nodes:
        for step, old in list(node.items() if isinstance(node, dict) else enumerate(node)):
            nodes += [((*where, step), old)] if isinstance(old, dict | list) else []
            for new in WRONG:
                if type(new) is not type(old):
                    node[step] = new
                    yield f"{(*where, step)} = {new!r}", json.dumps(root).encode()
            node[step] = old


def pickle_mutations(data):
    """Each value that the pickle makes is dropped at once, and another takes its place."""
    steps = list(pickletools.genops(data))
    ends = [position for _, _, position in steps[1:]] + [len(data)]
    pieces = [
        b"" if opcode.name == "FRAME" else data[start:end]
        for (opcode, _, start), end in zip(steps, ends, strict=True)
    ]
    for number, (opcode, argument, _) in enumerate(steps):
        made = [kind.obtype for kind in opcode.stack_after]
        if len(made) != 1 or opcode.name in ("MARK", "MEMOIZE"):
            continue
        head, tail = b"".join(pieces[: number + 1]), b"".join(pieces[number + 1 :])
        for new in WRONG[:-1]:  # A dict with other names passes for another release's.
            may_be_alike = "GET" in opcode.name and isinstance(new, str)
            if type(new) is not made[0] and not may_be_alike:
                other = pickletools.optimize(pickle.dumps(new, 2))[2:-1]
                where = f"step {number}, {opcode.name} {argument!r:.40} = {new!r}"
                yield where, head + pickle.POP + other + tail


# Each kind of file gives its mutations, and a function that stores one.


def json_file(file):
    return json_mutations(file.read_bytes()), file.write_bytes


def pickle_file(file):
    return pickle_mutations(file.read_bytes()), file.write_bytes


def record(file):
    data = file.read_bytes()
    text = data[-16 - int.from_bytes(data[-16:-12], "little") : -16]
    return json_mutations(text), lambda new: rewrite_record(file, lambda _: new)


def after_length(file, start=8):
    data = file.read_bytes()
    end = start + int.from_bytes(data[:8], "little")

    def store(text):
        file.write_bytes(struct.pack("<Q", len(text)) + data[8:start] + text + data[end:])

    return json_mutations(data[start:end]), store


def index(start):
    def kind(file):
        mutations, write = after_length(file, start)

        def store(text):
            write(text)
            stated = {"index": [file.stat().st_size, zlib.crc32(file.read_bytes())]}
            top = file.parents[1] / ".metadata"
            rewrite_record(top, lambda old: json.dumps(json.loads(old) | stated).encode())

        return mutations, store

    return kind


def sharding_info(file):
    data = file.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    about, write = header["__metadata__"], after_length(file)[1]

    def store(text):
        about["DCP_SHARDING_INFO"] = text.decode()
        write(json.dumps(header).encode())

    return json_mutations(about["DCP_SHARDING_INFO"]), store


def archive(file):
    with zipfile.ZipFile(BytesIO(file.read_bytes())) as old:
        members = {name: old.read(name) for name in old.namelist()}
    [pickled] = (name for name in members if name.endswith(".pkl"))

    def store(data):
        with zipfile.ZipFile(file, "w") as new:
            for name, content in (members | {pickled: data}).items():
                new.writestr(name, content)

    return pickle_mutations(members[pickled]), store


def ours(strategy):
    def make(path):
        state = {"a": slabs("a", TENSORS["a"], 0, [2]), "b": slabs("b", TENSORS["b"], 0, [])}
        state |= {"rng": ShardedObject("rng", [3], (1,), (0,)), "step": 1}
        dist_ckpt.save(state, path, strategy, metrics={"loss": 0.5})

    return make


def megatron_zarr(path):
    """One array of the fixture, which is quicker to read than all."""
    whole = path.parent / "whole"
    fixture("mcore_0_8_zarr_tp2pp2")(whole)
    path.mkdir()
    for name in ("metadata.json", "common.pt", "decoder.layers.mlp.linear_fc1.weight"):
        shutil.move(whole / name, path)


SUBJECTS = {
    "record": (ours(None), ".metadata", record),
    "marker": (ours(None), "metadata.json", json_file),
    "torch_dist index": (ours(None), "*/index", index(16)),
    "zarr index": (ours("zarr"), "*/index", index(8)),
    "compressed zarr index": (ours(ZarrSaveShardedStrategy(zstd_level=1)), "*/index", index(8)),
    "megatron zarr": (megatron_zarr, "*/.zarray", json_file),
    "megatron marker": (megatron_zarr, "metadata.json", json_file),
    "integrity": (fixture("mcore_0_21_torch_dist_tp2pp2"), "integrity.json", json_file),
    "dcp": (parsers.ZSTD, ".metadata", pickle_file),
    "dcp of one rank": (parsers.PER_RANK, "__1.metadata", pickle_file),
    "megatron": (parsers.FLAT, ".metadata", pickle_file),
    "safetensors": (parsers.SAFETENSORS, "*", after_length),
    "shard": (fixture("dcp_2_13_hf_sharded"), "*.safetensors", after_length),
    "shard's offsets": (fixture("dcp_2_13_hf_sharded"), "*.safetensors", sharding_info),
    "weight map": (parsers.indexed, "*.json", json_file),
}


def as_stored(path):
    return exact(read_all(path))


def wrong_outcomes(path, file, kind, is_right, most=MOST):
    mutations, store = kind(file)
    saved = {own: own.read_bytes() for own in (file, path / ".metadata") if own.exists()}
    sample, chance = [], random.Random(0)
    for seen, mutation in enumerate(mutations):
        at = seen if seen < most else chance.randrange(seen + 1)
        sample[at : at + 1] = [mutation] if at < most else []
    wrong, refused = [], 0
    for where, data in sample:
        store(data)
        try:
            if not is_right():
                wrong.append(f"{where}: other values")
        except CheckpointCorruptError:
            refused += 1
        except Exception as error:
            wrong.append(f"{where}: {error!r:.200}")
        for own, content in saved.items():
            own.write_bytes(content)
    assert refused
    return wrong


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_field_of_the_wrong_type_is_damage_or_does_not_matter(name, path):
    make, pattern, kind = SUBJECTS[name]
    make(path)
    original = as_stored(path)
    wrong = wrong_outcomes(path, min(path.glob(pattern)), kind, lambda: as_stored(path) == original)
    assert not wrong, "\n".join(wrong)


# A torch.save file may hold anything, so a mutated one can be the sound file of other values.


def test_a_torch_save_file_is_damaged_or_gives_the_tensors_that_torch_gives(path):
    path.mkdir()
    file, state = path / "a.pt", {"a": TENSORS["a"].T[1:], "c": torch.tensor([1 + 2j]).conj()}
    torch.save(state, file)
    state["c"] = state["c"].resolve_conj()

    def is_right():
        loaded = read_all(file)[0]
        changed = [k for k in state.keys() & loaded if exact(loaded[k]) != exact(state[k])]
        return all(loaded[k].equal(torch.load(file, weights_only=False)[k]) for k in changed)

    wrong = wrong_outcomes(path, file, archive, is_right)
    assert not wrong, "\n".join(wrong)


def test_a_ranks_file_is_damaged_or_gives_no_wrong_tensor(ranks, path):
    path.mkdir()
    ranks(4).run(write_placements, path)

    def is_right():
        """If a rank's part has become another value, its tensor is unsupported."""
        opened = dist_ckpt.open_checkpoint(path)
        assert not [why for why in opened.unsupported.values() if "unknown form" in why]
        return all(
            exact(opened.read_tensor(k)) == exact(WHOLE[k]) for k in opened.tensors.keys() & WHOLE
        )

    file = path / "model_world_size_4_rank_1.pt"
    wrong = wrong_outcomes(path, file, archive, is_right, MOST // 5)
    assert not wrong, "\n".join(wrong)
