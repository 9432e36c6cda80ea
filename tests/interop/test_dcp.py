"""Stock PyTorch DCP reads what we write, and we read what it writes."""

import io
import pickle
import shutil
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointLayoutError,
    ShardedObject,
    ShardedTensor,
)
from tests.support.megatron_ranks import blank, exact, raw_bytes, values

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)",
    "ignore:Detected an existing checkpoint",
    "ignore:ComplexHalf support",
)


def survives_torch_save(dtype):
    try:
        torch.save(values("probe", (2,), dtype), buffer := io.BytesIO())
        buffer.seek(0)
        return torch.load(buffer).dtype is dtype
    except (KeyError, RuntimeError, pickle.UnpicklingError):
        return False


def plain_dtypes():
    """Quantized tensors are left out: they are more than their bytes."""
    every = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    unquantized = (dtype for dtype in every if not str(dtype).startswith("torch.q"))
    return sorted(filter(survives_torch_save, unquantized), key=str)


DTYPES = plain_dtypes()
DCP_DTYPES = [dtype for dtype in DTYPES if "bits" not in str(dtype)]  # dcp.save fails on those.


def whole(key, tensor):
    return ShardedTensor.from_rank_offsets(key, tensor)


def leaves(tensors):
    return {key: whole(key, tensor) for key, tensor in tensors.items()}


def rows(key, shape, start, stop, dtype=torch.float32):
    """A request for some rows, which no other rank complements."""
    data = blank((stop - start, *shape[1:]), dtype)
    offset = (start, *[0] * (len(shape) - 1))
    return ShardedTensor(key, data, dtype, data.shape, shape, offset, None)


def dcp_load(path, like):
    state = {key: blank(tensor.shape, tensor.dtype) for key, tensor in like.items()}
    dcp.load(state, checkpoint_id=path)
    return state


def edit_metadata(path, change):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    change(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def samples(dtype):
    shapes = {"matrix": (5, 3), "scalar": (), "empty": (0, 2), "block": (2, 300, 3)}
    return {key: values(key, shape, dtype) for key, shape in shapes.items()}


def test_the_dtypes_under_test_include_the_unusual_ones():
    assert {torch.bool, torch.uint16, torch.complex128, torch.float8_e5m2} <= set(DTYPES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dcp_reads_every_dtype_that_we_write(path, dtype):
    tensors = samples(dtype)
    dist_ckpt.save(leaves(tensors), path)
    assert exact(dcp_load(path, tensors)) == exact(tensors)


@pytest.mark.parametrize("dtype", DCP_DTYPES, ids=str)
def test_we_read_every_dtype_that_dcp_writes(path, dtype):
    dcp.save(samples(dtype), checkpoint_id=path)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(samples(dtype))


def test_dcp_finds_our_dotted_keys_in_a_nested_request(path):
    dist_ckpt.save({"w": whole("model.layers.0.w", values("w", (3, 2)))}, path)
    state = {"model": {"layers": [{"w": blank((3, 2))}]}}
    dcp.load(state, checkpoint_id=path)
    assert exact(state) == exact({"model": {"layers": [{"w": values("w", (3, 2))}]}})


def test_dcp_does_not_see_our_common_state(path):
    dist_ckpt.save({"w": whole("w", values("w", (2,))), "step": 1}, path)
    with pytest.raises(dcp.CheckpointException, match="step"):
        dcp.load({"step": None}, checkpoint_id=path)


def test_dcp_to_torch_save_converts_our_checkpoint(path, tmp_path):
    tensors = {"model.w": values("w", (4, 3), torch.bfloat16), "count": values("count", ())}
    state = leaves(tensors) | {"rng": ShardedObject("rng", {"seed": 5}, (1,), (0,)), "step": 1}
    dist_ckpt.save(state, path)
    dcp_to_torch_save(path, tmp_path / "converted.pt")
    converted = torch.load(tmp_path / "converted.pt")
    assert exact(converted) == exact(tensors | {"rng/shard_0_1": [{"seed": 5}]})


# Several ranks

SHAPE = (7, 10)  # Neither axis divides by three.


@cache
def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")


def part(tensor, axis, rank):
    return tensor.chunk(dist.get_world_size(), axis)[rank].clone()


def as_dtensor(tensor, axis, rank):
    local = part(tensor, axis, rank)
    return DTensor.from_local(
        local, mesh(), [Shard(axis)], shape=tensor.shape, stride=tensor.stride()
    )


def as_leaf(key, tensor, axis, rank):
    local, offset = part(tensor, axis, rank), [0, 0]
    offset[axis] = rank * part(tensor, axis, 0).shape[axis]
    return ShardedTensor(key, local, local.dtype, local.shape, tensor.shape, tuple(offset), None)


def by_dtype(make):
    return {str(dtype): make(str(dtype), dtype) for dtype in DCP_DTYPES}


def we_save_rows_and_dcp_loads_columns(rank, path):
    dist_ckpt.save(by_dtype(lambda k, dtype: as_leaf(k, values(k, SHAPE, dtype), 0, rank)), path)
    state = by_dtype(lambda k, dtype: as_dtensor(blank(SHAPE, dtype), 1, rank))
    dcp.load(state, checkpoint_id=path)
    wanted = by_dtype(lambda k, dtype: part(values(k, SHAPE, dtype), 1, rank))
    assert exact({key: tensor.to_local() for key, tensor in state.items()}) == exact(wanted)


def test_dcp_reshards_our_checkpoint_into_dtensors(ranks, path):
    ranks(3).run(we_save_rows_and_dcp_loads_columns, path)


def dcp_saves_rows(rank, path):
    state = by_dtype(lambda k, dtype: as_dtensor(values(k, SHAPE, dtype), 0, rank))
    dcp.save(state | {"step": 4}, checkpoint_id=path)


def we_load_columns(rank, path):
    request = by_dtype(lambda k, dtype: as_leaf(k, blank(SHAPE, dtype), 1, rank))
    loaded = dist_ckpt.load(request, path, strict="raise_all")
    wanted = by_dtype(lambda k, dtype: part(values(k, SHAPE, dtype), 1, rank))
    assert exact(loaded) == exact(wanted | {"step": 4})


def test_we_reshard_dcps_dtensors_onto_another_number_of_ranks(ranks, path):
    ranks(3).run(dcp_saves_rows, path)
    ranks(2).run(we_load_columns, path)


# What DCP's files can hold


def strided():
    return {
        "transposed": values("t", (6, 9)).T,
        "channels_last": values("c", (4, 3, 5, 2)).contiguous(memory_format=torch.channels_last),
        "view": values("v", (9, 8))[2:7, 1::2],
    }


def test_items_that_are_not_row_major_load_whole_and_in_part(path):
    tensors = strided()
    dcp.save(tensors, checkpoint_id=path)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)
    request = {key: rows(key, tensor.shape, 1, 3) for key, tensor in tensors.items()}
    loaded = dist_ckpt.load(request, path, validate_access_integrity=False)
    assert exact(loaded) == exact({key: tensor[1:3] for key, tensor in tensors.items()})


def test_items_written_without_checksums_load(path):
    tensors = strided() | {"plain": values("plain", (40, 3))}
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save(tensors | {"step": 3}, checkpoint_id=path)
    finally:
        torch.serialization.set_crc32_options(before)
    request = leaves({key: blank(tensor.shape) for key, tensor in tensors.items()})
    assert exact(dist_ckpt.load(request, path)) == exact(tensors | {"step": 3})


LARGE = (1024, 1024)


@pytest.mark.parametrize("columns", [slice(0, 1024), slice(100, 357)], ids=["whole", "columns"])
def test_an_item_much_larger_than_the_memory_budget_loads(path, columns):
    tensor = values("w", LARGE)
    dcp.save({"w": tensor}, checkpoint_id=path)
    data = blank(tensor[:, columns].shape)
    leaf = ShardedTensor("w", data, data.dtype, data.shape, LARGE, (0, columns.start), None)
    dist_ckpt.load({"w": leaf}, path, memory_budget=64 << 10, validate_access_integrity=False)
    assert torch.equal(data.view(torch.int32), tensor[:, columns].view(torch.int32))


def test_plain_values_keep_their_nesting_around_the_tensors(path):
    def state(w, m):
        return {
            "model": {"w": w, "name.with.dots": "é"},
            "optim": {"groups": [{"lr": 0.5, "m": m}, {"lr": 0.25, "betas": (0.9, 0.99)}]},
            "losses": [2.5, None, b"\x00"],
            "step": 12,
        }

    saved = state(values("w", (3,)), values("m", (2,)))
    dcp.save(saved, checkpoint_id=path)
    request = {
        "model": {"w": whole("model.w", blank((3,)))},
        "optim": {"groups": [{"m": whole("optim.groups.0.m", blank((2,)))}, {}]},
    }
    assert exact(dist_ckpt.load(request, path)) == exact(saved)


def test_data_files_may_be_symbolic_links(path, tmp_path):
    tensors = samples(torch.float32)
    dcp.save(tensors, checkpoint_id=tmp_path / "blobs")
    path.mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (path / file.name).symlink_to(f"../blobs/{file.name}")
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)


# Damage

FILE = "__0_0.distcp"


def flip_a_bit_of(path, payload):
    data = bytearray((path / FILE).read_bytes())
    data[data.index(payload) + len(payload) - 1] ^= 1
    (path / FILE).write_bytes(data)


@pytest.mark.parametrize("stop", [2, None], ids=["other rows", "whole"])
@pytest.mark.parametrize("transposed", [False, True], ids=["row-major", "transposed"])
@pytest.mark.parametrize("side", [6, 400])
def test_a_flipped_bit_is_reported_with_file_and_key(path, side, transposed, stop):
    tensor = values("w", (side, side))
    state = {"intact": values("intact", (4,)), "weight": tensor.T if transposed else tensor}
    dcp.save(state, checkpoint_id=path)
    flip_a_bit_of(path, raw_bytes(tensor))
    request = {"w": rows("weight", tensor.shape, 0, stop or side)}
    with pytest.raises(CheckpointCorruptError) as caught:
        dist_ckpt.load(request, path, validate_access_integrity=False, memory_budget=64 << 10)
    assert FILE in str(caught.value) and "'weight'" in str(caught.value)
    loaded = dist_ckpt.load({"i": whole("intact", blank((4,)))}, path)
    assert exact(loaded) == exact({"i": state["intact"]})


def test_a_flipped_bit_in_a_plain_value_is_reported_with_file_and_key(path):
    dcp.save({"run": {"name": "a long enough name"}}, checkpoint_id=path)
    flip_a_bit_of(path, b"a long enough name")
    with pytest.raises(CheckpointCorruptError) as caught:
        dist_ckpt.load({}, path)
    assert FILE in str(caught.value) and "'run.name'" in str(caught.value)


@pytest.mark.parametrize("kept", [None, 0, 1000, -1], ids=["missing", "empty", "half", "all but 1"])
def test_a_missing_or_truncated_file_is_reported_with_file_and_key(path, kept):
    dcp.save({"weight": values("w", (10, 10))}, checkpoint_id=path)
    if kept is None:
        (path / FILE).unlink()
    else:
        (path / FILE).write_bytes((path / FILE).read_bytes()[:kept])
    with pytest.raises(CheckpointCorruptError) as caught:
        dist_ckpt.load_plain_tensors(path)
    assert FILE in str(caught.value) and "'weight'" in str(caught.value)


def test_a_truncated_metadata_file_is_reported(path):
    dcp.save({"w": values("w", (4,))}, checkpoint_id=path)
    (path / ".metadata").write_bytes((path / ".metadata").read_bytes()[:-20])
    with pytest.raises(CheckpointCorruptError, match=r"\.metadata"):
        dist_ckpt.load_plain_tensors(path)


def test_chunks_that_do_not_cover_the_request_are_an_error_and_nothing_is_filled(path):
    dcp.save({"intact": values("intact", (4,)), "w": values("w", (4, 3))}, checkpoint_id=path)

    def claim_more_rows(metadata):
        metadata.state_dict_metadata["w"].size = torch.Size((6, 3))

    edit_metadata(path, claim_more_rows)
    destinations = {"intact": blank((4,)), "w": blank((6, 3))}
    with pytest.raises(CheckpointLayoutError, match="'w' has no stored chunk"):
        dist_ckpt.load(leaves(destinations), path)
    assert exact(destinations) == exact({"intact": blank((4,)), "w": blank((6, 3))})
    covered = dist_ckpt.load({"w": rows("w", (6, 3), 1, 4)}, path, validate_access_integrity=False)
    assert exact(covered) == exact({"w": values("w", (4, 3))[1:]})


@pytest.mark.parametrize("name", ["{outside}", f"../{FILE}", f"sub/../../{FILE}"])
def test_file_names_that_leave_the_checkpoint_are_refused_and_never_deleted(path, tmp_path, name):
    dcp.save({"w": values("w", (4,))}, checkpoint_id=path)
    outside = tmp_path / FILE
    shutil.move(path / FILE, outside)
    (path / "sub").mkdir()

    def point_outside(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = name.format(outside=outside)

    edit_metadata(path, point_outside)
    with pytest.raises(CheckpointCorruptError, match=FILE):
        dist_ckpt.load_plain_tensors(path)
    with pytest.warns(dist_ckpt.CheckpointWarning, match="left behind"):
        dist_ckpt.save({"step": 1}, path)
    assert outside.exists()


# One library writes over the other


@pytest.mark.parametrize("theirs", [{"step": 2}, {}], ids=["with plain values", "tensors only"])
def test_after_dcp_overwrites_our_checkpoint_we_read_its_state_and_none_of_ours(path, theirs):
    old = leaves({"w": values("w", (4,), step=1), "gone": values("gone", (2,))})
    dist_ckpt.save(old | {"step": 1, "stale": True}, path, content_metadata={"old": 1})
    new = {"w": values("w", (4,), step=2)} | theirs
    dcp.save(new, checkpoint_id=path)
    loaded = dist_ckpt.load({"w": whole("w", blank((4,)))}, path, strict="raise_all")
    assert exact(loaded) == exact(new)
    assert dist_ckpt.load_content_metadata(path) is None


def test_after_dcp_overwrites_our_checkpoint_with_nothing_we_read_nothing(path):
    dist_ckpt.save({"w": whole("w", values("w", (4,))), "stale": True}, path)
    dcp.save({}, checkpoint_id=path)
    assert dist_ckpt.load({}, path, strict="raise_all") == {}


@pytest.mark.parametrize("keys", [["w"], []], ids=["with tensors", "common state only"])
def test_our_common_state_survives_a_tool_that_pickles_our_metadata_again(path, keys):
    tensors = {key: values(key, (4,)) for key in keys}
    dist_ckpt.save(leaves(tensors) | {"step": 1}, path)
    edit_metadata(path, lambda metadata: None)
    loaded = dist_ckpt.load(leaves({key: blank((4,)) for key in keys}), path)
    assert exact(loaded) == exact(tensors | {"step": 1})


def test_overwriting_dcps_checkpoint_deletes_its_data_files_and_no_others(path):
    dcp.save({"w": values("w", (4,), step=1), "step": 1, "stale": True}, checkpoint_id=path)
    (path / "notes.txt").write_text("keep")
    tensors = {"w": values("w", (4,), step=2)}
    dist_ckpt.save(leaves(tensors) | {"step": 2}, path)
    assert not (path / FILE).exists()
    assert (path / "notes.txt").read_text() == "keep"
    assert exact(dcp_load(path, tensors)) == exact(tensors)
    loaded = dist_ckpt.load({"w": whole("w", blank((4,)))}, path)
    assert exact(loaded) == exact(tensors | {"step": 2})


@pytest.mark.parametrize("over_ours", [False, True], ids=["fresh", "written over ours"])
def test_removing_keys_from_a_plain_dcp_checkpoint_is_refused(path, over_ours):
    if over_ours:
        dist_ckpt.save({"step": 0}, path)
    dcp.save({"a": values("a", (2,)), "b": values("b", (2,)), "step": 1}, checkpoint_id=path)
    with pytest.raises(CheckpointingException, match="neither ours nor Megatron's"):
        dist_ckpt.remove_sharded_tensors(path, "a")
    state = {"a": blank((2,)), "step": None}
    dcp.load(state, checkpoint_id=path)
    assert exact(state) == exact({"a": values("a", (2,)), "step": 1})
