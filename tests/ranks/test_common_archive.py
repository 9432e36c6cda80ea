"""How plain tensors lie in common.pt: once, aligned, with checksums, and readable by torch."""

import errno
import os
import zipfile

import pytest
import torch

import dist_ckpt
from dist_ckpt.serialization import packing
from dist_ckpt.testing.samples import matches, values
from tests.support.helpers import added_memory_mb, folders, whole
from tests.support.subclasses import identical


def save_directly(state, path):
    dist_ckpt.save(state, path)


def save_in_a_worker(state, path):
    with dist_ckpt.AsyncCallsQueue(persistent=True) as queue:
        queue.schedule_async_request(dist_ckpt.save(state, path, async_sharded_save=True))


def stored_bytes(path):
    files = [file.stat() for file in path.rglob("*") if file.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def varied_state():
    base = values("base", (1500, 1500))  # More than one staged piece.
    pair = torch.complex(base[0], base[1])
    square = base[:3, :3].clone()
    views = [square, square.T, square.view(9), square[:2], square.view(torch.int32)]
    return {
        "transposed": base.T,
        "long": base[:300],
        "odd": values("odd", (7,), torch.bfloat16),
        "scalar": torch.tensor(1.5),
        "empty": [torch.empty(0, 2), torch.empty(0, 2, dtype=torch.int8)],
        "same memory": [*views, pair, pair.conj(), base[0, :1].expand(5)],
    }


def check_archive(path, state):
    assert matches(dist_ckpt.load_common_state_dict(path), state)
    for mmap in (False, True):
        assert matches(torch.load(path / "common.pt", weights_only=True, mmap=mmap), state)
    content = (path / "common.pt").read_bytes()
    with zipfile.ZipFile(path / "common.pt") as archive:
        assert archive.testzip() is None
        for member in archive.infolist():
            header = content[member.header_offset :][:30]
            lengths = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
            assert (member.header_offset + 30 + sum(lengths)) % 64 == 0
            assert member.compress_type == zipfile.ZIP_STORED


@pytest.mark.parametrize("save", [save_directly, save_in_a_worker])
def test_every_kind_of_view_comes_back_here_and_in_torch(path, save):
    save(varied_state(), path)
    check_archive(path, varied_state())


def test_staged_pieces_survive_until_their_part_is_sent(s3):
    url = s3.url()
    dist_ckpt.save(varied_state(), url, storage_options=s3.options)
    loaded = dist_ckpt.load_common_state_dict(url, storage_options=s3.options)
    assert matches(loaded, varied_state())


@pytest.mark.parametrize("save", [save_directly, save_in_a_worker])
def test_tied_weights_are_stored_once(path, save):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    save({"model": model.state_dict()}, path)
    assert stored_bytes(path) < 1.02 * model[0].weight.nbytes
    assert matches(dist_ckpt.load_common_state_dict(path), {"model": model.state_dict()})


def test_what_torch_loads_takes_hooks(path):
    dist_ckpt.save({"w": torch.nn.Parameter(torch.ones(1))}, path)
    loaded = torch.load(path / "common.pt", weights_only=True)["w"]
    loaded.register_hook(lambda gradient: gradient * 3)
    loaded.sum().backward()
    assert loaded.grad == 3


def test_removing_keys_keeps_one_copy(path):
    state = {"plain": values("plain", (512, 512))}
    dist_ckpt.save(state | {"w": whole("w", torch.ones(1))}, path)
    dist_ckpt.remove_sharded_tensors(path, "w")
    assert stored_bytes(path) < 1.02 * state["plain"].nbytes
    check_archive(path, state)


@pytest.mark.parametrize(("elements", "can_link"), [(100, True), (100_000, False)])
def test_two_independent_copies(path, monkeypatch, elements, can_link):
    def refuse(*args):
        raise OSError(errno.EPERM, "no links here")

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    state = {"plain": values("plain", (elements, 2)).T}
    dist_ckpt.save(state, path)
    top, own = path / "common.pt", folders(path)[0] / "common.pt"
    assert not top.samefile(own) and top.read_bytes() == own.read_bytes()
    check_archive(path, state)


def test_more_tensors_than_a_zip_directory_counts(path):
    state = {"many": list(torch.arange(1 << 16, dtype=torch.int32))}
    dist_ckpt.save(state, path)
    with zipfile.ZipFile(path / "common.pt") as archive:
        assert archive.read("archive/data/65535") == (65535).to_bytes(4, "little")
    assert torch._C.PyTorchFileReader(str(path / "common.pt")).has_record("data/65535")


def test_sizes_and_offsets_beyond_32_bits(tmp_path):
    """Not through `save`, so that the file can be sparse."""

    class Sparse:
        def write(self, buffers, *, stable=False):
            for buffer in buffers:
                if buffer is zeros:
                    file.seek(len(zeros), os.SEEK_CUR)
                else:
                    file.write(buffer)

    class Huge:
        def __len__(self):
            return 4097 * len(zeros)

        def memory(self):
            return None

        def pieces(self):
            return [zeros] * 4097

    zeros, name = bytes(1 << 20), str(tmp_path / "huge.pt")
    with open(name, "wb") as file:
        packing.write_archive(Sparse(), {"data/0": Huge(), "data/1": b"behind"})
    with zipfile.ZipFile(name) as archive:
        assert archive.getinfo("archive/data/0").file_size == len(Huge())
        assert archive.read("archive/data/1") == b"behind"
    assert torch._C.PyTorchFileReader(name).get_record("data/1") == b"behind"


def memory_of_a_large_view(rank, path):
    state = {"model": {"w": torch.ones(5 << 10, 8 << 10)[:, 1:]}}  # 160 MB
    return added_memory_mb(lambda: dist_ckpt.save(state, path))


def test_a_large_view_is_not_copied_whole(ranks, path):
    assert ranks(1).run(memory_of_a_large_view, path)[0] < 64


def memory_of_a_large_plain_tensor(rank, path):
    state = {"plain": torch.ones(40 << 20)}  # 160 MB
    saving = added_memory_mb(lambda: dist_ckpt.save(state, path))
    return saving, added_memory_mb(lambda: dist_ckpt.load({}, path)) - 160


def test_a_large_plain_tensor_is_not_copied(ranks, path):
    [added] = ranks(1).run(memory_of_a_large_plain_tensor, path)
    assert max(added) < 64


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def with_attribute(value):
    value.hook = os.system
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_attribute(torch.ones(1)),
        lambda: with_attribute(torch.nn.Linear(1, 1).state_dict()),
        lambda: {os.system: torch.ones(1)},
        lambda: nested(torch.ones(1), 210),
        lambda: (((0,) * 300,) * 300,) * 300,
        lambda: torch.ones((1,) * 65),
        lambda: freed(torch.ones(4)),
    ],
    ids=["tensor's attribute", "dict's attribute", "key", "depth", "tuples", "axes", "freed"],
)
def test_what_would_not_load_is_found_among_tensors(path, make):
    with pytest.raises(dist_ckpt.CheckpointingException, match=r"state\['model'\]\['odd'\]"):
        dist_ckpt.save({"model": {"w": torch.ones(2), "odd": make()}}, path)
    assert not path.exists()


def test_a_reader_follows_the_file_that_a_commit_on_s3_is_moving(s3):
    url, tensor = s3.url(), values("a", (2_000_000,))
    dist_ckpt.save({"a": tensor}, url, storage_options=s3.options)
    store = dist_ckpt.open_store(url, s3.options)
    own = next(f"{name}/common.pt" for name in store.list() if name.startswith("save-"))
    store.delete_file(own)
    store.write_bytes(own, store.read_bytes("common.pt"))  # As it is just after the commit.
    opened = dist_ckpt.open_checkpoint(url, storage_options=s3.options)
    store.delete_file(own)
    assert identical(opened.read_common(), {"a": tensor})
