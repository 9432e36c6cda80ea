"""safetensors and torch.save files load as checkpoints do."""

import argparse
import collections
import json
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import Box, CheckpointCorruptError, CheckpointingException, ShardedTensor
from tests.support.helpers import added_memory_mb, count_reads, flip, warnings_of
from tests.support.megatron_ranks import blank, exact, raw_bytes, values

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *([torch.float4_e2m1fn_x2] if hasattr(torch, "float4_e2m1fn_x2") else []),
]


def save_legacy(state, file):
    torch.save(state, file, _use_new_zipfile_serialization=False)


def save_deflated(state, file):
    torch.save(state, file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


TORCH_WRITERS = {"zip": torch.save, "legacy": save_legacy, "deflated": save_deflated}
WRITERS = {"safetensors": save_file, **TORCH_WRITERS}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
each_torch_writer = pytest.mark.parametrize("write", TORCH_WRITERS.values(), ids=TORCH_WRITERS)


def save_indexed(folder, parts, kind):
    """As transformers lays a model out."""
    stem, suffix, write = {
        "safetensors": ("model", "safetensors", save_file),
        "torch": ("pytorch_model", "bin", torch.save),
    }[kind]
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, part in enumerate(parts, 1):
        name = f"{stem}-{number:05}-of-{len(parts):05}.{suffix}"
        write(part, folder / name)
        weight_map |= dict.fromkeys(part, name)
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return index


def named(*keys):
    return {key: values(key, (6, 9)) for key in keys}


@each_writer
def test_every_dtype_and_odd_shapes_load(write, path):
    tensors = {str(dtype): values("t", (3, 6), dtype) for dtype in DTYPES}
    tensors |= {"scalar": values("s", ()), "empty": values("e", (0, 3)), "a/é b": values("a", (1,))}
    write(tensors, path)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)
    assert dist_ckpt.load_common_state_dict(path) == {}


def load_columns(rank, paths):
    for path in paths:
        request = {
            key: ShardedTensor.from_rank_offsets(key, blank((6, 3)), (1, rank, 3)) for key in "ab"
        }
        wanted = {key: whole.chunk(3, 1)[rank] for key, whole in named("a", "b").items()}
        assert exact(dist_ckpt.load(request, path, strict="raise_all")) == exact(wanted), path


def test_ranks_load_their_shards_of_files_and_indexes(ranks, tmp_path):
    paths = []
    for name, write in WRITERS.items():
        write(named("a", "b"), tmp_path / name)
        paths.append(tmp_path / name)
    for kind in ("safetensors", "torch"):
        index = save_indexed(tmp_path / f"{kind} model", [named("a"), named("b")], kind)
        paths += [index, index.parent]
    ranks(3).run(load_columns, paths)


def test_the_hugging_face_caches_links_and_blobs_load(tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "main", tmp_path / "blobs"
    snapshot.parent.mkdir()
    blobs.mkdir()
    save_indexed(snapshot, [named("a"), named("b")], "safetensors")
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    for location in (snapshot, snapshot / "model.safetensors.index.json"):
        assert exact(dist_ckpt.load_plain_tensors(location)) == exact(named("a", "b"))
    assert exact(dist_ckpt.load_plain_tensors(blobs / "1")) == exact(named("b"))


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_an_index_must_agree_with_its_files(kind, path):
    index = save_indexed(path, [named("a", "extra"), named("b")], kind)
    files = json.loads(index.read_text())["weight_map"]

    def load_with(weight_map):
        index.write_text(json.dumps({"weight_map": weight_map}))
        return dist_ckpt.load_plain_tensors(path)

    assert load_with({"a": files["a"], "b": files["b"]}).keys() == {"a", "b", "extra"}
    assert {file.name for file in dist_ckpt.open_checkpoint(path).files()} == {
        file.name for file in path.iterdir()
    }
    for wrong, message in [
        (files["a"], "'b'.* do not hold"),
        ("absent.bin", r"absent\.bin is missing"),
        (f"../{path.name}/{files['b']}", "inside the checkpoint"),
    ]:
        with pytest.raises(CheckpointCorruptError, match=message):
            load_with(files | {"b": wrong})


def test_a_safetensors_files_own_metadata_is_the_content_metadata(path):
    save_file(named("a"), path, {"format": "pt", "base": "gpt2"})
    assert dist_ckpt.load_content_metadata(path) == {"base": "gpt2"}
    assert "no checksums" in dist_ckpt.open_checkpoint(path).audit()[0]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_named_as_one(name, tmp_path):
    (tmp_path / name).write_text("version https://example.invalid/spec/v1\noid sha256:00\n")
    with pytest.raises(CheckpointCorruptError, match="git lfs pull"):
        dist_ckpt.load({}, tmp_path)


@each_writer
def test_a_truncated_file_is_refused_when_it_is_opened(write, path):
    write({"w": values("w", (100, 100))}, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(CheckpointCorruptError, match=path.name):
        dist_ckpt.open_checkpoint(path)


# torch.save


@each_torch_writer
def test_a_training_state_is_parted_into_keys_and_common_state(write, path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    mask = values("mask", (5,))
    rest = {
        "args": argparse.Namespace(mask=mask, stats=np.arange(3.0)),
        "by pair": {(1, 2): values("pair", (2,))},
        "empty": {},
        "step": 7,
    }
    state = {
        "model": model.state_dict(),
        "optim": optimizer.state_dict(),
        "history": [{"w": torch.nn.Parameter(mask)}, "tag", (mask[1:], 3)],
        **rest,
    }
    write(state, path)

    buffers = {("optim", "state", n, "momentum_buffer"): s for n, s in enumerate(optimizer.state)}
    tensors = {
        **{("model", name): tensor for name, tensor in model.state_dict().items()},
        **{place: optimizer.state[p]["momentum_buffer"] for place, p in buffers.items()},
        ("history", 0, "w"): mask,
        ("history", 2, 0): mask[1:],
    }
    keys = {".".join(map(str, place)): place for place in tensors}
    assert dist_ckpt.open_checkpoint(path).key_paths == keys
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact({k: tensors[keys[k]] for k in keys})
    groups = {"state": {}, "param_groups": state["optim"]["param_groups"]}
    common = {"optim": groups, "history": [{}, "tag", (None, 3)], **rest}
    assert exact(dist_ckpt.load_common_state_dict(path)) == exact(common)
    leaf = ShardedTensor.from_rank_offsets("history.0.w", blank((5,)))
    loaded = dist_ckpt.load({"history": [{"w": leaf}, None, None]}, path)
    assert exact(loaded["history"]) == exact([{"w": mask}, "tag", (None, 3)])


def test_values_that_hold_tensors_of_their_own_are_common_state(path):
    generator = torch.Generator().manual_seed(5)
    queue = collections.deque([values("q", (3,))])
    sparse = torch.eye(2).to_sparse()
    torch.save({"w": torch.ones(2), "rng": generator, "queue": queue, "sparse": sparse}, path)
    assert dist_ckpt.load_tensors_metadata(path).keys() == {"w"}
    common, [warning] = warnings_of(dist_ckpt.load_common_state_dict, path)
    assert torch.equal(common["rng"].get_state(), generator.get_state())
    assert exact(list(common["queue"])) == exact(list(queue))
    assert isinstance(common["sparse"], dist_ckpt.Placeholder) and "sparse" in warning


class Outer:
    class Inner:
        def method(self):
            pass


def test_nested_classes_and_bound_methods_become_placeholders(path):
    torch.save({"w": torch.ones(2), "inner": Outer.Inner(), "hook": Outer.Inner().method}, path)
    assert dist_ckpt.load_plain_tensors(path)["w"].tolist() == [1, 1]
    common, [_] = warnings_of(dist_ckpt.load_common_state_dict, path)
    assert common["inner"].type_name.endswith("Outer.Inner")
    assert common["hook"].args[1] == "method"


def test_a_value_that_is_no_dict_is_under_the_key_value(path):
    torch.save(values("t", (4,)), path)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact({"value": values("t", (4,))})
    torch.save([values("t", (4,)), 2], path)
    assert dist_ckpt.load_tensors_metadata(path).keys() == {"value.0"}
    assert dist_ckpt.load_common_state_dict(path) == {"value": [None, 2]}


@pytest.mark.parametrize("write", [torch.save, save_legacy])
def test_a_pickled_module_and_clashing_keys_are_refused(write, path):
    write(torch.nn.Linear(2, 2), path)
    with pytest.raises(CheckpointingException, match=r"state_dict\(\)"):
        dist_ckpt.load({}, path)
    write({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, path)
    with pytest.raises(CheckpointingException, match=r"both have the key 'a\.b'"):
        dist_ckpt.load({}, path)


def test_conjugated_and_negated_views_load_by_value(path):
    numbers = torch.randn(4, 3, dtype=torch.complex64)
    torch.save({"conj": numbers.conj(), "neg": numbers.clone().conj().imag}, path)
    wanted = {"conj": numbers.conj().resolve_conj(), "neg": -numbers.imag}
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(wanted)


@st.composite
def views(draw):
    """A shape, strides that may overlap or be zero, an offset, and a box of that shape."""
    shape = draw(st.lists(st.integers(1, 9), max_size=4))
    strides = [draw(st.sampled_from([0, 1, 2, 7, 9, 81, 700, 9000])) for _ in shape]
    offsets = [draw(st.integers(0, size - 1)) for size in shape]
    sizes = [draw(st.integers(1, size - at)) for size, at in zip(shape, offsets, strict=True)]
    return shape, strides, draw(st.integers(0, 50)), Box(tuple(offsets), tuple(sizes))


STORAGE = torch.arange(300_000, dtype=torch.int32)


@each_torch_writer
@settings(max_examples=6)
@given(st.lists(views(), min_size=12, max_size=12), st.sampled_from([4096, 1 << 20]))
def test_any_box_of_any_views_of_one_storage_loads(tmp_path_factory, write, cases, budget):
    file = tmp_path_factory.getbasetemp() / "views.pt"
    tensors = {str(number): STORAGE.as_strided(*case[:3]) for number, case in enumerate(cases)}
    write(tensors, file)
    request, wanted = {}, {}
    for (key, tensor), (*_, box) in zip(tensors.items(), cases, strict=True):
        wanted[key] = tensor[box.slices_in(Box.whole(tensor.shape))].tolist()
        data = blank(box.sizes, torch.int32)
        request[key] = ShardedTensor(
            key, data, data.dtype, box.sizes, tensor.shape, box.offsets, None
        )
    loaded = dist_ckpt.open_checkpoint(file, memory_budget=budget).read(request)
    assert {key: tensor.tolist() for key, tensor in loaded.items()} == wanted


@pytest.mark.parametrize("transposed", [False, True])
def test_a_flipped_bit_anywhere_in_the_storage_is_reported(transposed, path):
    tensor = values("w", (300, 300))
    torch.save({"w": tensor.T if transposed else tensor, "other": torch.ones(2)}, path)
    flip(path, path.read_bytes().index(raw_bytes(tensor)) + tensor.nbytes - 1)
    checkpoint = dist_ckpt.open_checkpoint(path)
    for _ in range(2):  # A failed check must not count as done.
        with pytest.raises(CheckpointCorruptError, match=f"'w' in .*{path.name}"):
            checkpoint.read_tensor("w", Box((0, 0), (2, 2)))
    assert checkpoint.read_tensor("other").tolist() == [1, 1]
    assert dist_ckpt.open_checkpoint(path, verify=False).read_tensor("w").shape == (300, 300)


def test_an_audit_tells_of_files_without_checksums(path):
    torch.save(named("a"), path)
    assert dist_ckpt.open_checkpoint(path).audit() == []
    save_legacy(named("a"), path)
    assert "without checksums" in dist_ckpt.open_checkpoint(path).audit()[0]


@each_writer
def test_opening_and_one_small_tensor_read_little(write, path, monkeypatch):
    write({"large": values("large", (2 << 20,)), "small": values("small", (9,))}, path)
    reads = count_reads(monkeypatch)
    loaded = dist_ckpt.load({"s": ShardedTensor.from_rank_offsets("small", blank((9,)))}, path)
    assert exact(loaded) == exact({"s": values("small", (9,))})
    assert 0 < sum(reads) < 1 << 20


def test_many_views_of_one_storage_verify_it_once(path, monkeypatch):
    flat = values("flat", (1000, 250))
    tensors = {str(column): flat[:, column] for column in range(4)}
    tensors |= {f"row {row}": flat[row] for row in range(100)}
    torch.save(tensors, path)
    reads = count_reads(monkeypatch)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)
    assert sum(reads) < 6 * flat.nbytes


def memory_of_loading(rank, path):
    out = torch.ones(4096, 4096)
    checkpoint = dist_ckpt.open_checkpoint(path, memory_budget=1 << 20)
    added = added_memory_mb(lambda: checkpoint.read_tensor("w", out=out))
    return added, torch.equal(out[5], torch.arange(4096.0) * 4096 + 5)


def test_a_transposed_tensor_is_not_read_whole_into_memory(ranks, path):
    torch.save({"w": torch.arange(4096.0 * 4096).view(4096, 4096).T}, path)  # 64 MB
    [(added, is_right)] = ranks(1).run(memory_of_loading, path)
    assert is_right and added < 24
