"""What DCP writes with other options than the default ones, and the cost of reading it."""

import pickle
import shutil
import sys
import zipfile
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

import dist_ckpt
from dist_ckpt import Box, CheckpointCorruptError, CheckpointingException, CheckpointLayoutError
from tests.interop.test_foreign_fixtures import checkpoint
from tests.support.helpers import count_reads, flip
from tests.support.megatron_ranks import exact, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
needs_newer_dcp = pytest.mark.skipif(torch.__version__ < "2.9", reason="DCP cannot write this yet")


def save(state, path, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False, **options))


def save_zstd(state, path):
    save(state, path, _extensions=[ZStandard()])


def save_as_safetensors(state, path):
    if not hasattr(dcp.filesystem, "SerializationFormat"):
        pytest.skip("this torch cannot write safetensors items")
    save(state, path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)


def rewrite_items(path, change):
    """Replace each item by `change` of its bytes, as another writer might have stored it."""
    metadata = pickle.loads((path / ".metadata").read_bytes())
    data = bytearray(b"gap")
    for place in metadata.storage_data.values():
        old = (path / place.relative_path).read_bytes()[place.offset :][: place.length]
        new = change(old)
        place.relative_path, place.offset, place.length = "sub/data", len(data), len(new)
        data += new
    (path / "sub").mkdir()
    (path / "sub" / "data").write_bytes(data)
    (path / ".metadata").write_bytes(pickle.dumps(metadata, protocol=2))


def save_deflated(state, path):
    def deflate(item):
        result = BytesIO()
        with (
            zipfile.ZipFile(BytesIO(item)) as old,
            zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        return result.getvalue()

    save(state, path)
    rewrite_items(path, deflate)


def save_views(state, path):
    """As Megatron did up to 0.10: a view, with all the storage around it."""

    def widen(item):
        value, result = torch.load(BytesIO(item)), BytesIO()
        if isinstance(value, torch.Tensor):
            value = torch.stack([value, value], -1)[..., 1]
        torch.save(value, result)
        return result.getvalue()

    save(state, path)
    rewrite_items(path, widen)


WRITERS = [save, save_zstd, save_deflated, save_views, save_as_safetensors]


@pytest.mark.parametrize("write", WRITERS)
def test_small_and_large_items_load_whole_and_in_part(write, path):
    tensors = {"large": values("large", (700, 300)), "scalar": values("scalar", ())}
    tensors |= {f"small{n}": values(f"{n}", (5, 3), torch.bfloat16) for n in range(3)}
    tensors["also large"] = values("also", (700, 300))
    if write is not save_as_safetensors:
        tensors["transposed"] = values("t", (300, 700)).T
    write({"model": tensors, "run": {"step": 3}}, path)
    loaded = dist_ckpt.load_plain_tensors(path)
    assert exact(loaded) == exact({f"model.{key}": tensor for key, tensor in tensors.items()})
    assert dist_ckpt.load({}, path) == {"run": {"step": 3}}
    opened = dist_ckpt.open_checkpoint(path, memory_budget=32 << 10)
    for key, tensor in loaded.items():
        if tensor.dim():
            box = Box((1, 1), (len(tensor) - 2, 2))
            assert exact(opened.read_tensor(key, box)) == exact(tensor[1:-1, 1:3])
    assert any("without checksums" in note for note in opened.audit()) == (
        write is save_as_safetensors
    )


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("write", [save, save_zstd, save_deflated])
def test_reading_an_item_in_many_parts_stays_linear(write, threads, path, monkeypatch):
    tensor = values("w", (64, 32 << 10))
    write({"w": tensor}, path)
    opened, reads = dist_ckpt.open_checkpoint(path), count_reads(monkeypatch)
    boxes = [Box((row, 0), (1, 32 << 10)) for row in range(64)]
    with ThreadPoolExecutor(threads) as pool:
        rows = list(pool.map(lambda box: opened.read_tensor("w", box), boxes))
    assert exact(torch.cat(rows)) == exact(tensor)
    # Each thread may scan it, verify it and read it. Starting again for each part would take 32.
    assert tensor.nbytes <= sum(reads) < (3 * threads + 1) * tensor.nbytes


def test_many_small_items_take_few_reads_and_each_is_verified(path, monkeypatch):
    tensors = {f"w{n}": values(f"w{n}", (4, 4 + n % 2)) for n in range(200)}
    save(tensors, path)
    reads = count_reads(monkeypatch)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)
    assert len(reads) < 15
    file = path / "__0_0.distcp"
    flip(file, file.read_bytes().index(tensors["w150"].numpy().tobytes()))
    with pytest.raises(CheckpointCorruptError, match=r"'w150' in .*checksum"):
        dist_ckpt.load_plain_tensors(path)


@pytest.mark.parametrize("shape", [(30, 30), (600, 600)])
def test_a_flipped_bit_in_a_zstd_item_is_reported(shape, path):
    save_zstd({"w": values("w", shape)}, path)
    flip(path / "__0_0.distcp", (path / "__0_0.distcp").stat().st_size * 3 // 5)
    with pytest.raises(CheckpointCorruptError, match=r"'w' in .*__0_0\.distcp"):
        dist_ckpt.open_checkpoint(path).read_tensor("w", Box((0, 0), (1, 1)))


def test_zstd_without_its_library_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert dist_ckpt.load_tensors_metadata(checkpoint("dcp_2_13_zstd"))
    with pytest.raises(CheckpointingException, match=r"pip install 'dist_ckpt\[zstd\]'"):
        dist_ckpt.load_plain_tensors(checkpoint("dcp_2_13_zstd"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_metadata_may_hold_numpy_integers_and_extras_of_any_kind(protocol, path):
    save({"w": values("w", (4, 300))}, path)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.state_dict_metadata["w"].size = (np.int32(4), np.int64(300))
    metadata.extra = [{1.5, b"", b"bytes"}, frozenset("a"), {(1,): -(10**30)}, np.ones(2), path]
    metadata.more = defaultdict(list, a=[np.float32(1), bytearray(3), "é" * 300, deque([1])])
    (path / ".metadata").write_bytes(pickle.dumps(metadata, protocol))
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact({"w": values("w", (4, 300))})


def test_an_audit_tells_of_zero_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        save({"w": values("w", (4,)), "v": values("v", (4,))}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert any("without checksums" in note for note in dist_ckpt.open_checkpoint(path).audit())


@pytest.mark.parametrize(
    ("lost", "error", "message"),
    [
        (["__1.metadata"], CheckpointCorruptError, "rank 1"),
        (["__1.metadata", "__1_0.distcp"], CheckpointLayoutError, "no stored chunk"),
        (["__0.metadata"], dist_ckpt.CheckpointNotFoundError, "never finished"),
    ],
)
def test_per_rank_metadata_needs_every_rank(lost, error, message, path):
    shutil.copytree(checkpoint("dcp_2_13_per_rank_metadata"), path)
    for name in lost:
        (path / name).unlink()
    with pytest.raises(error, match=message):
        dist_ckpt.load_plain_tensors(path)


def save_own_values(rank, path):
    dcp.save({"seed": rank, "same": torch.ones(2)}, checkpoint_id=path, use_collectives=False)


@needs_newer_dcp
def test_an_audit_tells_of_values_that_differ_between_ranks(ranks, path):
    ranks(3).run(save_own_values, path)
    assert dist_ckpt.load({}, path) == {"seed": 0}
    [note] = [note for note in dist_ckpt.open_checkpoint(path).audit() if "different" in note]
    assert "'seed'" in note and "'same'" not in note


def test_one_shard_of_the_hugging_face_writer_stands_for_all(path):
    shutil.copytree(checkpoint("dcp_2_13_hf_sharded"), path)
    first, second = sorted(path.iterdir())
    assert exact(dist_ckpt.load_plain_tensors(first)) == exact(dist_ckpt.load_plain_tensors(path))
    first.unlink()
    with pytest.raises(CheckpointLayoutError, match="no stored chunk"):
        dist_ckpt.load_plain_tensors(second)


@pytest.mark.parametrize("distributed", [False, True])
@needs_newer_dcp
def test_the_hugging_face_writers_indexed_output_loads(distributed, path):
    tensors = {key: values(key, (3, 5)) for key in "ab"}
    writer = dcp.HuggingFaceStorageWriter(
        str(path), {"a": 1, "b": 2}, save_distributed=distributed, enable_consolidation=distributed
    )
    dcp.save(tensors, storage_writer=writer)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(tensors)
