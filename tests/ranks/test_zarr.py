"""Our zarr format: stock readers, chunks that straddle ranks, damage, memory, and the extra."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import (
    Box,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointLayoutError,
    ShardedObject,
    StreamedTensor,
)
from dist_ckpt.memory import tensor_bytes
from dist_ckpt.strategies.zarr import ZarrLoadShardedStrategy, ZarrSaveShardedStrategy, array_paths
from dist_ckpt.testing.samples import (
    blank,
    flat_slabs,
    model_state,
    same_bits,
    slab,
    slabs,
    values,
)
from tests.support.helpers import added_memory_mb, count_reads, flip, folders, loads_as, whole
from tests.support.layouts import layouts, leaves_of, shapes

ROOT = Path(__file__).parents[2]
FROZEN = ROOT / "tests" / "data" / "zarr_2"
STANDARD = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
STANDARD = [*STANDARD.split(), "complex64", "complex128"]
FP8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
LEVELS = pytest.mark.parametrize("level", [None, 3])


def small_chunks(chunk_bytes, level=None):
    return ZarrSaveShardedStrategy(chunk_bytes=chunk_bytes, zstd_level=level)


def with_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}
    return tensorstore.open(spec, read=True).result().read().result()


def with_zarr(path, **options):
    return np.asarray(zarr.open_array(path, mode="r", **options)[...])


def holds(array, tensor):
    return array.shape == tensor.shape and array.tobytes() == tensor_bytes(tensor)


@LEVELS
def test_stock_libraries_read_every_dtype(path, level):
    names = [*STANDARD, "bfloat16", *FP8, "bits16"]
    tensors = {name: values(name, (13, 7), getattr(torch, name)) for name in names}
    state = {name: slabs(name, tensor, 0, [5]) for name, tensor in tensors.items()}
    dist_ckpt.save(state, path, small_chunks(64, level))
    for name, location in array_paths(path).items():
        array = with_tensorstore(location)
        assert array.dtype.name == {"bits16": "uint16"}.get(name, name)
        assert holds(array, tensors[name])
        if name in (*STANDARD, "bits16"):
            assert holds(with_zarr(location), tensors.pop(name))
    assert tensors.keys() == {"bfloat16", *FP8}
    assert loads_as(state, path)


def test_stock_libraries_find_any_key_and_shape(path):
    plain = ["layers.0.lora_A-1", "_x", "c"]
    odd = ["a/b", "a b", "a_b", "A_b", "..", "zarr.json", "__x", "x.__lock", "ü%2F?#", "k" * 300]
    sizes = [(), (0,), (3, 0), (1, 1), (5, 2, 3)]
    tensors = {key: values(key, sizes[n % 5]) for n, key in enumerate(plain + odd)}
    dist_ckpt.save({key: whole(key, tensor) for key, tensor in tensors.items()}, path, "zarr")
    [folder] = folders(path)
    record, _ = json.JSONDecoder().raw_decode((path / ".metadata").read_text("latin-1"))
    assert record["folder"] == folder.name
    paths = array_paths(path)
    assert [paths[key] for key in plain] == [str(folder / "arrays" / key) for key in plain]
    assert len({location.lower() for location in paths.values()}) == len(tensors)
    members = zarr.open_group(folder / "arrays", mode="r").arrays()
    assert {array.attrs["key"] for _, array in members} == tensors.keys()
    for key, tensor in tensors.items():
        assert holds(with_zarr(paths[key]), tensor)
        assert holds(with_tensorstore(paths[key]), tensor)


def test_zarr_python_reads_from_a_bucket(s3):
    url, tensor = s3.url(), values("w", (40, 30))
    state = {"w": flat_slabs("a/b c", tensor, [77, 800])}
    dist_ckpt.save(state, url, small_chunks(1000, 1), storage_options=s3.options)
    location = array_paths(url, storage_options=s3.options)["a/b c"]
    assert holds(with_zarr(location, storage_options=s3.options), tensor)
    assert not [name for name in s3.keys(url) if "fragments" in name]


def test_the_manuals_examples_run(path):
    head, embedding = values("head", (8, 4)), values("embedding", (6, 4), torch.bfloat16)
    state = {"h": whole("head.weight", head), "e": whole("embedding.weight", embedding)}
    scope = {"state": state, "checkpoint": path}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/zarr.md").read_text(), re.DOTALL):
        exec(code, scope)
    assert holds(scope["rows"], head[2:5])
    assert holds(scope["embedding"], embedding)
    assert same_bits(scope["as_torch"], embedding)


def save_layout(rank, path, shape, shards, chunk_bytes, level):
    leaves = leaves_of(rank, "w", shape, torch.int16, shards)
    dist_ckpt.save({"w": leaves}, path, small_chunks(chunk_bytes, level))


@settings(max_examples=20)
@given(st.data(), shapes, st.integers(8, 300), st.sampled_from([None, 1]))
def test_any_layout_on_several_ranks_makes_the_global_array(
    ranks, tmp_path_factory, data, shape, chunk_bytes, level
):
    path = tmp_path_factory.mktemp("layout")
    ranks(3).run(save_layout, path, shape, data.draw(layouts(shape, 3)), chunk_bytes, level)
    assert holds(with_zarr(array_paths(path)["w"]), values("w", shape, torch.int16))
    assert not list(path.glob("*/fragments"))
    leaves = leaves_of(0, "w", shape, torch.int16, data.draw(layouts(shape, 1)))
    assert loads_as({"w": leaves}, path)


class Observed(ZarrSaveShardedStrategy):
    """The second rank misbehaves as told, and each rank notes which chunks it finds or makes."""

    def __init__(self, trouble):
        super().__init__(chunk_bytes=400)
        self.trouble = trouble

    def write(self, job):
        folder = Path(job.store.path())
        if job.rank == 1 and self.trouble == "fails":
            raise RuntimeError("out of luck")
        while job.rank == 1 and self.trouble and not (folder / "first_is_done").exists():
            job.store.list()
            time.sleep(0.01)
        receipt = super().write(job)
        if job.rank == 0:
            (folder / "first_is_done").touch()
        return receipt

    def build_index(self, summary):
        folder = Path(summary.store.path())
        if self.trouble == "garbles":
            for file in folder.glob("fragments/1"):
                file.write_bytes(bytes(file.stat().st_size))
        before = set(folder.glob("arrays/*/c*"))
        index = super().build_index(summary)
        (folder / "late").write_text(str(len(set(folder.glob("arrays/*/c*")) - before)))
        return index


def save_observed(rank, path, trouble, timeout):
    dist_ckpt.save(model_state(rank, 3, step=1), path, Observed(trouble), timeout=timeout)


@pytest.fixture
def impatient(ranks):
    ranks(3).run(set_patience, 0.2)
    yield ranks(3)
    ranks(3).run(set_patience, 10.0)


def set_patience(rank, seconds):
    from dist_ckpt.strategies.zarr import strategy

    strategy._LONGEST_PATIENCE = seconds


def late_chunks(path):
    return int((folders(path)[0] / "late").read_text())


def test_owners_assemble_their_chunks_themselves(ranks, path):
    ranks(3).run(save_observed, path, None, 60)
    assert late_chunks(path) == 0
    assert loads_as(model_state(0, 1, step=1), path)


def test_the_first_rank_assembles_what_a_late_rank_held_up(impatient, path):
    impatient.run(save_observed, path, "late", 60)
    assert late_chunks(path) > 0
    assert loads_as(model_state(0, 1, step=1), path)
    assert not list(path.glob("*/fragments"))


@pytest.mark.parametrize(
    ("trouble", "message"), [("fails", "out of luck"), ("garbles", "altered from .*fragments/1")]
)
def test_lost_fragments_fail_the_save_on_every_rank(impatient, path, trouble, message):
    dist_ckpt.save(model_state(0, 1), path, "zarr")
    error = impatient.fail(CheckpointingException, save_observed, path, trouble, 60)
    assert re.search(message, error)
    assert loads_as(model_state(0, 1), path)


def test_a_tensor_with_a_hole_is_refused(path):
    state = {"w": slab("w", values("w", (10, 4)), 0, 0, 6)}
    with pytest.raises(CheckpointLayoutError, match=r"'w'.*\[6:10, 0:4\].*torch_dist"):
        dist_ckpt.save(state, path, "zarr", validate_access_integrity=False)


def damage(kind, array):
    """Returns the file that it harmed."""
    first, second, *_, last = sorted(array.glob("c.*"))
    if kind == "swapped":
        shutil.copy(second, first)
    elif kind == "missing":
        first.unlink()
    elif kind == "cut":
        first.write_bytes(first.read_bytes()[:-1])
    elif kind == "trailer":
        flip(first, -1)
    elif kind == "padding":
        flip(last, -10)
    elif kind == "document":
        flip(array / "zarr.json", 12)
    return {"padding": last, "document": array / "zarr.json"}.get(kind, first)


@LEVELS
@pytest.mark.parametrize("kind", ["swapped", "missing", "cut", "trailer", "padding", "document"])
def test_damage_names_key_and_file(path, kind, level):
    state = {"w": whole("the/key", values("w", (5, 65536), torch.uint8)), "step": 1}
    state["other"] = whole("other", values("other", (3,)))
    dist_ckpt.save(state, path, small_chunks(2 * 65536, level))
    file = damage(kind, Path(array_paths(path)["the/key"]))
    with pytest.raises(CheckpointCorruptError) as caught:
        dist_ckpt.load(blank(state), path)
    assert "'the/key'" in str(caught.value) and str(file) in str(caught.value)
    del state["w"]
    assert loads_as(state, path)


def test_a_missing_chunk_of_zeros_is_an_error_even_without_verifying(path):
    state = {"w": whole("w", torch.zeros(100, 10))}
    dist_ckpt.save(state, path, small_chunks(1000))
    file = damage("missing", Path(array_paths(path)["w"]))
    with pytest.raises(CheckpointCorruptError, match=file.name):
        dist_ckpt.load(state, path, verify=False)


def test_stock_libraries_see_a_flipped_bit(path):
    dist_ckpt.save({"w": whole("w", values("w", (9, 9)))}, path, "zarr")
    location = array_paths(path)["w"]
    flip(Path(location, "c.0.0"), 50)
    for read in (with_zarr, with_tensorstore):
        with pytest.raises(ValueError, match=r"(?i)checksum|digest"):
            read(location)


def test_the_listed_files_are_the_stored_ones(path):
    dist_ckpt.save(model_state(0, 1), path, small_chunks(50_000, 1))
    listed = dist_ckpt.open_checkpoint(path).files()
    stored = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    assert {file.name for file in listed} == stored
    assert all(file.size == file.needed for file in listed if "/c." in file.name)


def test_zstd_shrinks_what_it_can(path):
    dist_ckpt.save({"w": whole("w", torch.ones(1000, 1000))}, path, small_chunks(1 << 20, 1))
    assert sum(file.stat().st_size for file in path.glob("*/arrays/w/*")) < 40_000


def test_a_few_rows_cost_a_part_of_a_chunk(path, monkeypatch):
    tensor = values("w", (2048, 1024))
    dist_ckpt.save({"w": whole("w", tensor)}, path, "zarr")
    reads = count_reads(monkeypatch)
    rows = {"w": slab("w", tensor, 0, 500, 510)}
    assert loads_as(rows, path, validate_access_integrity=False)
    assert 10 * 4096 < sum(reads) < 300_000


def stream_through(rank, path, level):
    """The memory that 288 MB in uneven columns add on their way out, and on their way back."""
    shape, strategy = (6000, 12007), ZarrSaveShardedStrategy(zstd_level=level)

    def fill(part, out):
        rows, columns = (
            torch.arange(a, a + n, dtype=torch.int32) for a, n in zip(*part, strict=True)
        )
        torch.add(rows[:, None] * shape[1], columns, out=out)

    boxes = [Box((0, 0), (6000, 5003)), Box((0, 5003), (6000, 7004))]
    state = {"w": [StreamedTensor("w", torch.int32, shape, box, fill) for box in boxes]}
    alone = {"process_group": torch.distributed.new_group([0])}
    if rank:
        return None
    dist_ckpt.save({"w": whole("w", torch.ones(1))}, path, strategy, **alone)
    saving = added_memory_mb(lambda: dist_ckpt.save(state, path, strategy, **alone))
    target = torch.ones(shape, dtype=torch.int32)
    loading = added_memory_mb(lambda: dist_ckpt.load({"w": whole("w", target)}, path, **alone))
    assert torch.equal(target.view(-1), torch.arange(target.numel(), dtype=torch.int32))
    return saving, loading


@pytest.mark.parametrize("level", [None, 1])
def test_a_streamed_tensor_passes_in_bounded_memory(ranks, path, level):
    saving, loading = ranks(3).run(stream_through, path, level)[0]
    shutil.rmtree(path)
    assert saving < 128 and loading < 128


def frozen_state():
    numbers = torch.arange(23 * 9, dtype=torch.float32).view(23, 9)
    return {
        "flat": flat_slabs("layer/0 weight", numbers, [40, 101]),
        "half": whole("half", numbers[:3].bfloat16()),
        "scalar": whole("scalar", torch.tensor(7)),
        "empty": whole("empty", torch.zeros(0, 3)),
        "notes": ShardedObject("notes", {"seed": 5}, (1,), (0,)),
        "step": 12,
    }


@pytest.mark.parametrize("name", ["raw", "zstd"])
@pytest.mark.parametrize("strategy", [None, "zarr", ("zarr", 1), ZarrLoadShardedStrategy()])
def test_a_checkpoint_of_the_first_release_loads(name, strategy):
    assert loads_as(frozen_state(), FROZEN / name, strategy=strategy, strict="raise_all")


def test_ours_is_not_taken_for_megatrons(path):
    dist_ckpt.save(frozen_state(), path, "zarr")
    marker = json.loads((path / "metadata.json").read_text())
    assert (marker["sharded_backend"], marker["sharded_backend_version"]) == ("zarr", 2)
    (path / ".metadata").unlink()
    with pytest.raises(CheckpointCorruptError, match=r"\.metadata is missing"):
        dist_ckpt.load_plain_tensors(path)


def test_a_torch_dist_checkpoint_has_no_array_paths(path):
    dist_ckpt.save({}, path)
    with pytest.raises(CheckpointingException, match="is a torch_dist checkpoint"):
        array_paths(path)


@pytest.mark.parametrize(
    "options",
    [{"zstd_level": 0}, {"zstd_level": True}, {"chunk_bytes": 1 << 31}, {"thread_count": "2"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(CheckpointingException, match=f"{next(iter(options))} must be an int"):
        ZarrSaveShardedStrategy(**options)


def test_without_the_extra_only_uncompressed_loads_work(path, monkeypatch):
    for name in ("zarr", "numcodecs", "tensorstore"):
        monkeypatch.setitem(sys.modules, name, None)
    assert loads_as(frozen_state(), FROZEN / "raw")
    with pytest.raises(CheckpointingException, match=r'pip install "dist_ckpt\[zarr\]"'):
        dist_ckpt.load(blank(frozen_state()), FROZEN / "zstd")
    with pytest.raises(CheckpointingException, match=r'pip install "dist_ckpt\[zarr\]"'):
        dist_ckpt.save(frozen_state(), path, "zarr")


def test_what_a_worker_imports_needs_neither_torch_nor_the_extra():
    code = (
        "import sys, dist_ckpt.strategies.zarr as z; z.register(); "
        "print(*{'torch', 'zarr', 'numcodecs', 'tensorstore'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b""


def test_interleaved_destinations_read_a_chunk_once_each(path, monkeypatch):
    tensor = values("w", (256, 256))
    dist_ckpt.save({"w": whole("w", tensor)}, path, "zarr")
    reads = count_reads(monkeypatch)
    assert loads_as({"w": slabs("w", tensor, 1, [1, 100])}, path, memory_budget=8192)
    assert sum(reads) < 3.2 * tensor.nbytes
