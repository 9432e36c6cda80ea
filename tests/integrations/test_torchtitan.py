"""torchtitan's own manager, optimizers, schedulers and loader, with stock DCP as the control."""

import importlib.util
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.staging import StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.packaging.test_manual import blocks
from tests.support.async_support import until
from tests.support.dcp_support import Holder, frozen, is_ours
from tests.support.ranks import Ranks

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("torchtitan"), reason="`make test-all` installs torchtitan"
    ),
    pytest.mark.timeout(300),
]

MODES = ["disabled", "async", "async_with_pinned_mem"]
NEED_A_GPU = ("use_pinned_memory", "use_non_blocking_copy")


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, rank):
        self.at = 100 * rank

    def __iter__(self):
        while True:
            self.at += 1
            yield (torch.arange(4) + self.at) % 11

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Trainer:
    """Uses torchtitan's components as its own trainer does, which needs a GPU."""

    def __init__(self, folder, seed, replicas=1, device="cpu", **config):
        from torchtitan.components import checkpointer, dataloader, optimizer
        from torchtitan.protocols.state_dict_adapter import StateDictAdapter

        class Prefixing(StateDictAdapter):
            def to_hf(self, state):
                return {f"model.{key}": value for key, value in state.items()}

            def from_hf(self, state):
                return {key.removeprefix("model."): value for key, value in state.items()}

        torch.manual_seed(seed)
        rank, size = dist.get_rank(), dist.get_world_size()
        layers = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 9), torch.nn.Linear(9, 11)
        self.model, self.device = torch.nn.Sequential(*layers), device
        mesh = init_device_mesh(device, (replicas, size // replicas), mesh_dim_names=("dp", "fsdp"))
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh if replicas > 1 else mesh["fsdp"])
        adamw = optimizer.default_adamw(lr=0.1)
        adamw.implementation = "for-loop"
        self.optimizers = adamw.build(model_parts=[self.model])
        schedule = optimizer.LRSchedulersContainer.Config(warmup_steps=4)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=20)
        self.loader = dataloader.ParallelAwareDataloader(Numbers(rank), rank, size, batch_size=2)
        self.progress = Holder({"step": 0})
        settings = checkpointer.CheckpointManager.Config(enable=True, interval=2, **config)
        self.manager = settings.build(
            dataloader=self.loader,
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            states={"train_state": self.progress},
            sd_adapter=Prefixing(None, None),
            base_folder=str(folder),
        )

    def train(self, until_step, is_last=False):
        """The state after each step."""
        states, batches = {}, iter(self.loader)
        for step in range(self.progress.state["step"] + 1, until_step + 1):
            self.optimizers.zero_grad()
            self.model(next(batches).to(self.device)).square().mean().backward()
            self.manager.maybe_wait_for_staging()
            self.optimizers.step()
            self.schedulers.step()
            self.progress.state["step"] = step
            self.manager.save(step, last_step=is_last and step == until_step)
            states[step] = self.state()
        self.manager.maybe_wait_for_saving()
        return states

    def state(self):
        parts = self.model, self.optimizers, self.schedulers, self.progress
        return [frozen(part.state_dict()) for part in parts]


@contextmanager
def trainer_on(library, *args, **kwargs):
    from torchtitan.components.checkpointer import dcp as manager_module

    with ExitStack() as stack:
        for name in ("save", "async_save", "load"):  # Put back for the next test of this rank.
            stack.enter_context(mock.patch.object(torch_dcp, name, getattr(torch_dcp, name)))
        # It collects garbage twice for each save, which would take most of these tests' time.
        stack.enter_context(mock.patch.object(manager_module, "GarbageCollection"))
        if library == "ours":
            exec(next(text for text in blocks("docs/dcp.md", "python") if "install" in text))
        if not torch.accelerator.is_available():  # Without one, DCP's stager cannot be made.

            def on_cpu(**options):
                return StagingOptions(**options | dict.fromkeys(NEED_A_GPU, False))

            stack.enter_context(mock.patch.object(manager_module, "StagingOptions", on_cpu))
        trainer = Trainer(*args, **kwargs)
        stack.callback(trainer.manager.close)
        yield trainer


def train(rank, library, folder, mode):
    with trainer_on(library, folder, 0, async_mode=mode, keep_latest_k=2) as trainer:
        return trainer.train(7)


def resume(rank, library, folder, **options):
    with trainer_on(library, folder, 1, load_only=True, **options) as trainer:
        assert trainer.manager.load()
        return trainer.state(), trainer.train(7)


@pytest.fixture(scope="module")
def worlds():
    with Ranks(2) as two, Ranks(4) as four:
        yield two, four


@pytest.fixture(scope="module")
def control(worlds, tmp_path_factory):
    """A run on stock DCP: its folder, and each rank's state after each step."""
    folder = tmp_path_factory.mktemp("stock")
    return folder, worlds[0].run(train, "stock", folder, "async")


def check_resumes(worlds, library, folder, expected):
    assert worlds[0].run(resume, library, folder) == [(own[6], {7: own[7]}) for own in expected]
    # torchtitan's loader cannot change its number of ranks.
    other = partial(resume, exclude_from_loading=["dataloader"], replicas=2)
    for loaded, _ in worlds[1].run(other, library, folder):
        assert loaded == expected[0][6]


def steps_in(folder):
    return sorted(Path(folder, "checkpoint").iterdir())


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_saves_what_both_resume_from(worlds, control, tmp_path, mode):
    assert worlds[0].run(train, "ours", tmp_path, mode) == control[1]
    until(lambda: [step.name for step in steps_in(tmp_path)] == ["step-4", "step-6"])
    assert all(map(is_ours, steps_in(tmp_path)))
    for library in ("ours", "stock"):
        check_resumes(worlds, library, tmp_path, control[1])
    ours, stock = (
        torch_dcp.FileSystemReader(steps_in(folder)[-1]).read_metadata()
        for folder in (tmp_path, control[0])
    )
    assert ours.planner_data == stock.planner_data


def test_it_resumes_a_stock_run(worlds, control):
    assert not any(map(is_ours, steps_in(control[0])))
    check_resumes(worlds, "ours", *control)


def export_and_start_from_it(rank, folder, in_hf):
    with trainer_on("ours", folder / "a", 0, async_mode="async", last_save_in_hf=in_hf) as trainer:
        weights = trainer.train(3, is_last=True)[3][0]
    start = {"initial_load_path": str(steps_in(folder / "a")[-1]), "initial_load_in_hf": in_hf}
    with trainer_on("ours", folder / "b", 1, **start) as trainer:
        assert trainer.manager.load()
        return trainer.state()[0] == weights


@pytest.mark.parametrize("in_hf", [False, True])
def test_the_last_step_is_exported_and_starts_another_run(worlds, tmp_path, in_hf):
    assert all(worlds[0].run(export_and_start_from_it, tmp_path, in_hf))
    last = steps_in(tmp_path / "a")[-1]
    assert list(last.glob("*.safetensors")) if in_hf else is_ours(last)
