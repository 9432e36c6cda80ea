"""Reading the plain tensors of the common state by key, in place, and checked."""

import zipfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import dist_ckpt
from dist_ckpt import CheckpointCorruptError
from dist_ckpt.testing.samples import values
from dist_ckpt.tools import verify
from tests.support.helpers import added_memory_mb, count_reads, flip, folders, whole
from tests.support.subclasses import identical


def test_they_get_keys_only_when_asked_and_never_count_as_unrequested(path):
    plain = {"a": {"b": values("x", (2, 3))}, "a.b": values("y", (2,)), "w": values("z", (1,))}
    hidden = Namespace(inside=plain["a.b"])
    dist_ckpt.save({"leaf": whole("w", torch.ones(4)), "args": hidden, **plain}, path)
    assert list(dist_ckpt.load_plain_tensors(path)) == ["w"]
    expected = {"a.b": plain["a"]["b"], "state['a.b']": plain["a.b"], "state['w']": plain["w"]}
    found = dist_ckpt.load_plain_tensors(path, common_tensors=True)
    assert identical(found, {"w": torch.ones(4)} | expected)
    request = {"leaf": whole("w", torch.zeros(4)), "a.b": torch.zeros(2)}
    loaded = dist_ckpt.load(request, path, strict="raise_all")
    assert loaded["a.b"] is request["a.b"] and identical({key: loaded[key] for key in plain}, plain)
    assert identical(loaded["args"].inside, plain["a.b"])


def test_those_of_the_first_release_have_keys_too():
    frozen = Path(__file__).parents[1] / "data" / "format_1"
    found = dist_ckpt.load_plain_tensors(frozen, common_tensors=True)
    assert found["betas"].tolist() == [0.5, 0.75]


def test_a_dict_that_contains_itself_still_loads(path):
    inner = {"t": torch.ones(2)}
    inner["self"] = inner
    dist_ckpt.save({"inner": inner}, path)
    loaded = dist_ckpt.load({"other": torch.zeros(1)}, path)["inner"]
    assert loaded["self"] is loaded and loaded["t"].tolist() == [1, 1]


def large(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)])


@pytest.mark.parametrize("as_dict", [False, True])
def test_they_are_read_once_and_straight_into_the_request(path, monkeypatch, as_dict):
    saved, fresh = large(0), large(1)
    dist_ckpt.save({"model": saved.state_dict(), "step": 3}, path)
    reads, request = count_reads(monkeypatch), {"model": fresh.state_dict() if as_dict else fresh}
    assert added_memory_mb(lambda: dist_ckpt.load(request, path)) < 30
    assert sum(reads) < 1.05 * sum(p.nbytes for p in saved.parameters())
    assert identical(fresh.state_dict(), saved.state_dict())


def test_the_names_of_a_wrapped_modules_state_dict(path):
    saved, fresh = (nn.DataParallel(nn.Linear(2, 2)) for _ in range(2))
    dist_ckpt.save({"model": saved.state_dict()}, path)
    assert identical(
        dist_ckpt.load({"model": fresh}, path)["model"].state_dict(), saved.state_dict()
    )


@pytest.mark.parametrize("position", [20, 200, 700_000, 3_000_000, -300, -30])
def test_damage_anywhere_in_a_large_file_is_found(path, position):
    state = {"a": values("a", (400_000,)), "b": values("b", (400_000,)), "n": 1}
    dist_ckpt.save(state, path)
    flip(folders(path)[0] / "common.pt", position)
    for request in ({}, {"a": torch.zeros(400_000), "b": torch.zeros(400_000)}):
        with pytest.raises(CheckpointCorruptError, match=r"common\.pt"):
            dist_ckpt.load(request, path)
    assert not verify(path).ok


def test_verify_finds_damage_in_the_copy_that_only_megatron_reads(path):
    dist_ckpt.save({"a": values("a", (400_000,))}, path)
    top, own = path / "common.pt", folders(path)[0] / "common.pt"
    top.unlink()
    top.write_bytes(own.read_bytes())
    flip(top, 700_000)
    [problem] = verify(path).problems
    assert f"copy {own.relative_to(path)} over it" in problem
    top.write_bytes(own.read_bytes())
    assert verify(path).ok


def many_small():
    """Over several pieces of the pass that verifies the file, with a large tensor among them."""
    state = {f"t{n}": values(f"t{n}", (1000 + n,)) for n in range(1200)}
    return state | {"t600": values("large", (300_000,))}


def zeros_like(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


@pytest.mark.parametrize("checked", [True, False])
def test_many_small_ones_take_few_reads(path, monkeypatch, checked):
    state = many_small()
    dist_ckpt.save(state, path)
    reads, request = count_reads(monkeypatch), zeros_like(state)
    dist_ckpt.load(request, path, verify=checked)
    assert identical(request, state)
    assert sum(reads) < 2.1 * (path / "common.pt").stat().st_size
    assert not checked or len(reads) < 50


def test_a_header_across_two_pieces_of_the_verifying_pass(path):
    for length in range(696_000, 697_200, 16):
        state = {key: values(key, (700_000,), torch.uint8) for key in "abcd"}
        state["c"] = state["c"][:length].clone()
        dist_ckpt.save(state, path)
        with zipfile.ZipFile(path / "common.pt") as archive:
            if 0 < (2 << 20) - archive.getinfo("archive/data/3").header_offset < 30:
                break
    else:
        pytest.fail("No header lay across the boundary")
    assert identical(dist_ckpt.load(zeros_like(state), path), state)


def test_a_separate_copy_of_the_folder_is_checked_by_itself(path):
    state = many_small()
    dist_ckpt.save(state, path)
    own = folders(path)[0] / "common.pt"
    content = own.read_bytes()
    own.unlink()
    own.write_bytes(content)
    flip(own, -30)  # In the directory, which a load takes from the other copy.
    assert identical(dist_ckpt.load(zeros_like(state), path), state)
    assert not verify(path).ok
    flip(own, content.index(state["t7"].numpy().tobytes()))
    for request in ({}, zeros_like(state)):
        with pytest.raises(CheckpointCorruptError, match=r"save-.*common\.pt"):
            dist_ckpt.load(request, path)


@pytest.mark.parametrize("is_saved_transposed", [False, True])
@pytest.mark.parametrize("is_wanted_transposed", [False, True])
def test_any_order_in_memory_is_filled_and_autograd_is_told(
    path, is_saved_transposed, is_wanted_transposed
):
    saved, target = values("w", (3, 3)), torch.zeros(3, 3)
    saved = saved.T if is_saved_transposed else saved
    weight = nn.Parameter(target.T if is_wanted_transposed else target)
    loss = weight.square().sum()
    dist_ckpt.save({"w": saved}, path)
    assert dist_ckpt.load({"w": weight}, path)["w"] is weight and torch.equal(weight, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_state_dict_of_another_precision_is_filled_too(path):
    saved, fresh = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4, dtype=torch.bfloat16)
    dist_ckpt.save({"model": saved.state_dict(), "best": torch.tensor(0.5)}, path)
    request = {"model": fresh.state_dict(), "best": (best := torch.tensor(7))}
    with pytest.warns(dist_ckpt.CheckpointWarning, match="'model.weight' .float32 to bf") as caught:
        loaded = dist_ckpt.load(request, path)
    assert len(caught) == 1
    assert torch.equal(fresh.weight, saved.weight.bfloat16())
    assert torch.equal(loaded["model"]["weight"], saved.weight)
    assert (loaded["best"].item(), best.item()) == (0.5, 7)
    wider = torch.nn.Linear(3, 4, dtype=torch.float64)
    dist_ckpt.load({"model": wider.state_dict()}, path)  # Nothing is lost, so there is no warning.
    assert torch.equal(wider.weight, saved.weight.double())
