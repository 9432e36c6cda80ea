"""Other libraries' settings and back ends, as their makers specify them."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import dist_ckpt
from dist_ckpt import CheckpointingException
from dist_ckpt.memory import wait_for_devices
from tests.support.helpers import save_step, stored_step, warnings_of

MPS = torch.device("mps")


def test_zarrs_default_format_changes_nothing(path):
    zarr = pytest.importorskip("zarr")
    with zarr.config.set({"default_zarr_format": 2}):
        save_step(0, 1, path, 1, strategy="zarr")
        assert stored_step(path) == 1
    [arrays] = path.glob("save-*/arrays")
    assert zarr.open_group(arrays, mode="r", zarr_format=3).metadata.zarr_format == 3
    assert '"zarr_format": 3' in (arrays / "zarr.json").read_text()


def test_mpi_is_refused_for_lack_of_a_store(path, monkeypatch):
    """With a stand-in for the library, torch makes the group, and its empty store, as ever."""
    c10d, library = dist.distributed_c10d, SimpleNamespace(rank=lambda: 0, size=lambda: 2)
    monkeypatch.setattr(c10d, "_MPI_AVAILABLE", True)
    monkeypatch.setattr(c10d, "ProcessGroupMPI", Mock(create=lambda _: library), raising=False)
    monkeypatch.setattr(dist.ProcessGroup, "_register_backend", Mock())
    dist.init_process_group("mpi")
    try:
        for call in (dist_ckpt.save, dist_ckpt.load):
            with pytest.raises(CheckpointingException, match=r"MPI.*no key-value store.*gloo"):
                call({"step": 1}, path, timeout=2)
    finally:
        dist.destroy_process_group()
    assert not path.exists()


class OnMps(TorchFunctionMode):
    """Tensors that say they are on Apple's GPU, and that cannot be float64, as there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_there = bool(args) and getattr(args[0], "is_on_mps", False)
        if function == torch.Tensor.device.__get__ and is_there:
            return MPS
        if function is torch.Tensor.to or "device" in kwargs:
            is_there = any(given is MPS for given in (*args, *kwargs.values()))
        args = [torch.device("cpu") if given is MPS else given for given in args]
        result = function(*args, **{k: "cpu" if v is MPS else v for k, v in kwargs.items()})
        if is_there and isinstance(result, torch.Tensor):
            if result.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            result.is_on_mps = True
        return result


def optimizer_of(parameter, **options):
    return torch.optim.SGD([("weight", parameter)], momentum=0.9, **options)


@pytest.mark.parametrize("strided", [False, True])
def test_float64_state_for_a_parameter_on_mps(path, strided):
    saved = optimizer_of(parameter := torch.zeros(2, 3), lr=torch.tensor(0.1, dtype=torch.float64))
    momentum = torch.full((3, 2), 0.5, dtype=torch.float64).T
    saved.state[parameter]["momentum_buffer"] = momentum if strided else momentum.contiguous()
    dist_ckpt.save({"optimizer": saved}, path)
    with OnMps():
        parameter = torch.zeros(2, 3, device=MPS)
        loaded = optimizer_of(parameter, lr=torch.tensor(1.0, device=MPS))
        _, [warning] = warnings_of(dist_ckpt.load, {"optimizer": loaded}, path)
    assert "momentum_buffer' (float64 to float32)" in warning
    assert loaded.state[parameter]["momentum_buffer"].equal(momentum.float())
    assert loaded.param_groups[0]["lr"].item() == 0.1


def test_waiting_for_mps(monkeypatch):
    calls = []
    monkeypatch.setattr(torch._C, "_mps_deviceSynchronize", lambda: calls.append(1), raising=False)
    wait_for_devices([SimpleNamespace(device=MPS, is_cpu=False)])
    assert calls == [1]
