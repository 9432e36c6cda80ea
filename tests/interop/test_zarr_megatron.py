"""The zarr checkpoints of Megatron-Core up to 0.15: a real one, and variants built by hand."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import zarr

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointWarning,
    ShardedObject,
)
from dist_ckpt.storage.location import open_store
from dist_ckpt.strategies.zarr import array_paths
from dist_ckpt.testing.samples import blank, flat_slabs, slab, slabs, values
from tests.interop.test_foreign_fixtures import checkpoint, described, expected, expected_tensors
from tests.support.helpers import count_reads, flip, loads_as, whole
from tests.support.megatron_ranks import exact

NAME = "mcore_0_8_zarr_tp2pp2"
KEY = "decoder.layers.mlp.linear_fc1.weight"

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint names:dist_ckpt.CheckpointWarning")


@pytest.fixture
def copy(path):
    return shutil.copytree(checkpoint(NAME), path)


@pytest.fixture
def empty(path):
    path.mkdir()
    shutil.copy(checkpoint(NAME) / "metadata.json", path)
    torch.save({}, path / "common.pt")
    return path


def add_array(path, key, array, chunks, **options):
    options = {"compressors": None, "config": {"write_empty_chunks": True}} | options
    stored = zarr.create_array(
        path / key, shape=array.shape, dtype=array.dtype, chunks=chunks, zarr_format=2, **options
    )
    stored[...] = array
    (path / key / ".zattrs").unlink(missing_ok=True)


def edit_array(path, **fields):
    file = path / KEY / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def all_objects(location, **options):
    stored = dist_ckpt.load_sharded_metadata(location, **options)
    request = {key: leaf for key, leaf in stored.items() if isinstance(leaf, ShardedObject)}
    return dist_ckpt.load({"objects": request}, location, **options)["objects"]


def assert_is_the_fixture(location, **options):
    assert exact(dist_ckpt.load_plain_tensors(location, **options)) == exact(expected_tensors(NAME))
    objects = {key: entry["data"] for key, entry in expected(NAME)["objects"].items()}
    assert exact(described(all_objects(location, **options))) == exact(objects)
    with pytest.warns(CheckpointWarning, match="ModelType"):
        common = dist_ckpt.load_common_state_dict(location, **options)
    assert exact(described(common)) == exact(expected(NAME)["common"])


def test_everything_comes_back_without_the_extra(monkeypatch):
    for name in ("zarr", "numcodecs", "tensorstore"):
        monkeypatch.setitem(sys.modules, name, None)
    assert_is_the_fixture(checkpoint(NAME))
    assert array_paths(checkpoint(NAME))[KEY] == str(checkpoint(NAME) / KEY)


@pytest.mark.parametrize("strategy", [None, "zarr", ("zarr", 1)])
def test_it_loads_under_other_cuts(strategy):
    state = {
        key: flat_slabs(key, tensor, [3, 7]) if number % 2 else slabs(key, tensor, 0, [1])
        for number, (key, tensor) in enumerate(expected_tensors(NAME).items())
    }
    request = {"state": blank(state)}
    loaded = dist_ckpt.load(request, checkpoint(NAME), strategy)["state"]
    assert exact(loaded) == exact({key: [s.data for s in shards] for key, shards in state.items()})


def test_it_loads_from_a_bucket_and_is_replaced_there(s3):
    url, options = s3.url(), {"storage_options": s3.options}
    store = open_store(url, s3.options)
    key = "optimizer.state.exp_avg.output_layer.bias"
    for pattern in (f"{key}*/*", "rng_state/*", "common.pt", "metadata.json"):
        for file in checkpoint(NAME).glob(pattern):
            store.write_bytes(str(file.relative_to(checkpoint(NAME))), file.read_bytes())
    loaded = dist_ckpt.load_plain_tensors(url, **options)
    assert exact(loaded) == exact({key: expected_tensors(NAME)[key]})
    assert len(all_objects(url, **options)) == 4
    dist_ckpt.save({"step": 1}, url, "zarr", **options)
    left = {name for name in s3.keys(url) if not name.startswith("save-")}
    assert left == {".metadata", "common.pt", "metadata.json"}


def test_object_names_from_before_0_8(copy):
    for file in (copy / "rng_state").iterdir():
        file.rename(file.with_name(file.name.replace("_2.2.pt", "_2.pt")))
    assert_is_the_fixture(copy)


def test_an_object_that_is_a_list_stays_one(empty):
    (empty / "a/b").mkdir(parents=True)
    torch.save([[1]], empty / "a/b/shard_0_1.pt")
    assert all_objects(empty) == {"a/b/shard_0_1": [[1]]}


def test_nested_keys_scalars_edges_and_every_dtype(empty):
    tensors = {
        "a": values("a", (7, 5), torch.float64),
        "a/b c": values("b", (4, 4), torch.bool),
        "a/9": values("9", (3,), torch.float16),
        "d/e/0.sync": values("sync", (5,), torch.int64),
        "scalar": values("scalar", (), torch.uint8),
        "empty": values("empty", (0, 2), torch.complex64),
    }
    for key, tensor in tensors.items():
        add_array(empty, key, tensor.numpy(), (3, 2)[: tensor.ndim])
    (empty / "logs").mkdir()
    (empty / "logs" / "17").write_text("unrelated")
    shutil.copytree(checkpoint(NAME), empty / "another")
    assert exact(dist_ckpt.load_plain_tensors(empty)) == exact(tensors)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("<i4", {"compressors": {"id": "blosc"}}),
        ("<i4", {"compressors": {"id": "zstd", "level": 1}}),
        ("<i4", {"compressors": {"id": "zlib", "level": 1}}),
        ("<i4", {"order": "F"}),
        (">i4", {}),
    ],
)
def test_arrays_that_were_encoded_afterwards(empty, dtype, options):
    tensor = values("w", (7, 5), torch.int32)
    add_array(empty, "w", tensor.numpy().astype(dtype), (3, 2), **options)
    assert loads_as({"w": slabs("w", tensor, 1, [3])}, empty)
    file = empty / "w" / "1.1"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(CheckpointCorruptError, match=r"'w' in .*w/1\.1"):
        dist_ckpt.load_plain_tensors(empty)


def test_a_few_rows_cost_only_their_bytes(empty, monkeypatch):
    tensor = values("w", (1000, 1000))
    add_array(empty, "w", tensor.numpy(), (1000, 1000))
    reads = count_reads(monkeypatch)
    assert loads_as({"w": slab("w", tensor, 0, 500, 510)}, empty, validate_access_integrity=False)
    assert 40_000 < sum(reads) < 50_000


@pytest.mark.parametrize("size", [None, 95, 97])
@pytest.mark.parametrize("chunk", ["0.0.0", "2.1.0"])
def test_a_missing_or_resized_chunk_is_an_error(copy, chunk, size):
    edit_array(copy, fill_value=0)
    file = copy / KEY / chunk
    file.unlink()
    if size:
        file.write_bytes(bytes(size))
    for read in (dist_ckpt.load_plain_tensors, lambda at: dist_ckpt.open_checkpoint(at).audit()):
        with pytest.raises(CheckpointCorruptError) as caught:
            read(copy)
        assert str(file) in str(caught.value) and repr(KEY) in str(caught.value)


def test_a_lost_description_does_not_hide_its_tensor(copy):
    (copy / KEY / ".zarray").unlink()
    with pytest.raises(CheckpointCorruptError, match=rf"{KEY}/\.zarray is missing"):
        dist_ckpt.load_plain_tensors(copy)


def test_a_damaged_object_is_an_error(empty):
    (empty / "o").mkdir()
    file, data = empty / "o" / "shard_0_1.pt", np.arange(200, dtype=np.uint8)
    torch.save(torch.from_numpy(data), file)
    flip(file, file.read_bytes().index(data.tobytes()) + 9)
    with pytest.raises(CheckpointCorruptError, match=r"'o/shard_0_1' in .*\.pt.*checksum"):
        all_objects(empty)


@pytest.mark.parametrize(
    "fields",
    [
        {"shape": [1 << 60, 24, 8]},
        {"shape": [1 << 40, 24, 8], "chunks": [1 << 38, 6, 8]},
        {"shape": [1 << 40, 24, 8], "chunks": [1 << 38, 6, 8], "compressor": {"id": "zlib"}},
        {"shape": [2, 24, 8]},
        {"shape": [-4, 24, 8]},
        {"shape": [4.0, 24, 8]},
        {"shape": "424"},
        {"chunks": [0, 6, 8]},
        {"chunks": [1, 6]},
        {"dtype": "|O"},
        {"dtype": "<f4"},
        {"dtype": [["a", "<i2"]]},
        {"compressor": {"id": "pickle"}},
        {"filters": [{"id": "pickle"}]},
        {"order": None},
        {"zarr_format": 3},
        {"dimension_separator": "/"},
    ],
    ids=str,
)
def test_a_false_description_is_an_error_that_names_the_array(copy, fields):
    edit_array(copy, **fields)
    with pytest.raises(CheckpointingException, match=KEY):
        dist_ckpt.load_plain_tensors(copy)


def test_a_loop_of_links_is_an_error(empty):
    (empty / "a").mkdir()
    for name in "xy":
        (empty / "a" / name).symlink_to(".")
    with pytest.raises(CheckpointCorruptError, match="nested"):
        dist_ckpt.load_plain_tensors(empty)


def test_the_audit_says_what_cannot_be_verified():
    opened = dist_ckpt.open_checkpoint(checkpoint(NAME))
    assert "no checksums" in opened.audit()[0]
    files = (file for file in checkpoint(NAME).rglob("*") if file.is_file())
    needed = {str(f.relative_to(checkpoint(NAME))) for f in files if f.parent.suffix != ".sync"}
    assert {file.name for file in opened.files()} == needed
    assert all(file.size >= file.needed for file in opened.files())


@pytest.mark.parametrize("strategy", ["zarr", "torch_dist"])
def test_a_save_replaces_it_and_spares_other_files(copy, strategy):
    (copy / "notes.txt").write_text("mine")
    (copy / "rng_state" / "notes.txt").write_text("mine")
    state = {"w": whole(KEY, values("w", (3, 3)))}
    dist_ckpt.save(state, copy, strategy)
    left = {entry.name for entry in copy.iterdir() if not entry.name.startswith("save-")}
    assert left == {".metadata", "common.pt", "metadata.json", "notes.txt", "rng_state"}
    assert loads_as(state, copy, strict="raise_all")


def test_removing_keys_is_refused(copy):
    with pytest.raises(CheckpointingException, match="another directory"):
        dist_ckpt.remove_sharded_tensors(copy, "optimizer")
    assert_is_the_fixture(copy)
