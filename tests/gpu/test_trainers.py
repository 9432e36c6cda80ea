"""Real trainers on a GPU, each in an NCCL job of one rank, with its own saver as the control."""

import os
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_ckpt
from tests.support import megatron_cpu, megatron_trainer
from tests.support.dcp_support import is_ours
from tests.support.megatron_ranks import MegatronRanks, exact
from tests.support.ranks import Ranks

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
DEVICE, BACKEND = "cuda", "nccl"


@pytest.fixture
def rank():
    """Runs a function in a new job, since trainers leave state behind."""
    with Ranks(1, backend=BACKEND) as world:
        yield lambda *arguments, **options: world.run(*arguments, **options)[0]


def start_megatron(rank, folder, installed):
    sys.path.insert(0, str(folder))
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    megatron_cpu.use_group_step_adam()
    if installed:
        import dist_ckpt.megatron

        dist_ckpt.megatron.install()


def with_megatron(rank, function, folder, flags):
    return function(rank, folder, f"{flags} --distributed-backend nccl"), exact(
        torch.cuda.get_rng_state()
    )


def test_megatron_resumes_from_ours_and_we_from_its(tmp_path):
    release = megatron_trainer.release_folder("0.19.2")
    train, resume = megatron_trainer.train, megatron_trainer.resume
    background = "--async-save --use-persistent-ckpt-worker --async-strategy mcore"
    with (
        MegatronRanks(1, start=(start_megatron, release, False), backend=BACKEND) as stock,
        MegatronRanks(1, start=(start_megatron, release, True), backend=BACKEND) as ours,
    ):
        for number, flags in enumerate(["", "--dist-ckpt-optim-fully-reshardable"]):
            folder = tmp_path / str(number)
            saved = stock.run(with_megatron, train, folder / "stock", flags)
            assert stock.run(with_megatron, resume, folder / "stock", flags) == saved
            assert ours.run(with_megatron, resume, folder / "stock", flags) == saved
            for name, how in {"now": "", "later": background}.items():
                assert ours.run(with_megatron, train, folder / name, f"{flags} {how}") == saved
                assert is_ours(folder / name / "iter_0000002")
                for reader in (stock, ours):
                    assert reader.run(with_megatron, resume, folder / name, flags) == saved


def fit_lightning(rank, folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.lightning_support import assert_same, fit, state_of

    for kind in ("single", "ddp", "fsdp"):
        control = state_of(trainer := fit(kind, 4, is_stock=True, device=DEVICE))
        assert trainer.strategy.root_device.type == DEVICE
        for asynchronous in (False, True):
            last = ModelCheckpoint(folder / f"{kind}{asynchronous}", save_top_k=0, save_last=True)
            fit(kind, 2, last, device=DEVICE, asynchronous=asynchronous)
            resumed = fit(kind, 4, resume=last.last_model_path, device=DEVICE)
            assert_same(state_of(resumed), control)


def test_lightning_goes_on_as_if_it_had_not_stopped(rank, tmp_path):
    pytest.importorskip("lightning")
    rank(fit_lightning, tmp_path)


def train_transformers(rank, folder, mode):
    os.environ["USE_HUB_KERNELS"] = "0"  # With a GPU, transformers would download some.
    from tests.support.pretrained import differing, tiny
    from tests.support.trainers import run

    tiny("llama", attention_dropout=0.1).save_pretrained(source := folder / "model")
    settings = {"use_cpu": False, "fp16": mode == "fp16", "bf16": mode == "sharded"}
    if mode == "sharded":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    control, _ = run(rank, source, folder / "stock", mode, stock=True, **settings)
    whole, _ = run(rank, source, folder / "ours", mode, **settings)
    assert all(own.device.type == DEVICE for key, own in whole[8].items() if key.endswith("weight"))
    assert differing(whole[8], control[8]) == [] != differing(whole[8], whole[3])
    for writer in ("ours", "stock")[: 1 if mode == "sharded" else 2]:
        start = folder / writer / "checkpoint-3"
        resumed, _ = run(rank, source, folder / f"after {writer}", mode, start, **settings)
        assert differing(resumed[8], whole[8]) == []


@pytest.mark.parametrize("mode", ["plain", "fp16", "lora", "sharded"])
def test_the_trainer_of_transformers_does_too(rank, tmp_path, mode):
    pytest.importorskip("transformers", "5.27")
    rank(train_transformers, tmp_path, mode)


def move_pretrained(rank, folder):
    os.environ["USE_HUB_KERNELS"] = "0"
    from dist_ckpt.huggingface import load_pretrained, save_pretrained
    from tests.support.pretrained import TOKENS, differing, on_meta, opened, tiny, weights

    for family in ("llama", "qwen3_moe"):
        tiny(family).save_pretrained(source := folder / family)
        model, control = on_meta(source), opened(source).to(DEVICE)
        for part in (*model.base_model.layers, model):
            fully_shard(part, mesh=init_device_mesh(DEVICE, (1,)))
        load_pretrained(model, source)
        with torch.no_grad():
            assert torch.equal(*(own(TOKENS.to(DEVICE)).logits for own in (model, control)))
        save_pretrained(model, folder / f"{family} again")
        assert differing(weights(opened(folder / f"{family} again")), weights(control)) == []


def test_pretrained_weights_go_in_and_out(rank, tmp_path):
    pytest.importorskip("transformers", "5.27")
    rank(move_pretrained, tmp_path)


def run_torchtitan(rank, folder):
    from tests.integrations.test_torchtitan import MODES, steps_in, trainer_on

    def train(library, place, mode):
        with trainer_on(library, place, 0, device=DEVICE, async_mode=mode) as trainer:
            return trainer.train(7)

    control = train("stock", folder / "stock", "disabled")
    for mode in MODES:
        assert train("ours", folder / mode, mode) == control
        assert all(map(is_ours, steps_in(folder / mode)))
        for library in ("ours", "stock"):
            with trainer_on(library, folder / mode, 1, device=DEVICE, load_only=True) as trainer:
                assert trainer.manager.load()
                assert (trainer.state(), trainer.train(7)) == (control[6], {7: control[7]})


def test_torchtitan_in_each_mode(rank, tmp_path):
    pytest.importorskip("torchtitan")
    rank(run_torchtitan, tmp_path)


def resume_with_a_manager(rank, folder, optimizer, **options):
    def build(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(2048, 2048, device=DEVICE) for _ in range(3)]
        layers[1].requires_grad_(False)
        model = torch.nn.Sequential(*layers, torch.nn.Dropout())
        fully_shard(model, mesh=init_device_mesh(DEVICE, (1,)))
        trained = [own for own in model.parameters() if own.requires_grad]
        random = dist_ckpt.PerRank(dist_ckpt.RandomState())
        return {"model": model, "optimizer": optimizer(trained), "random": random}

    def train(state, steps, manager=None):
        for step in steps:
            state["model"](torch.randn(4, 2048, device=DEVICE)).sin().mean().backward()
            with torch.compiler.set_stance("force_eager"):
                state["optimizer"].step()
            state["optimizer"].zero_grad()
            if manager:
                manager.save(step, state)
        return exact([own.full_tensor() for own in state["model"].parameters()])

    options |= {"every_steps": 2, "local_dir": folder / "local", "local_every_steps": 1}
    whole = train(build(0), range(1, 9))
    with dist_ckpt.CheckpointManager(folder / "run", reuse_unchanged=True, **options) as manager:
        train(build(0), range(1, 6), manager)
    for place, step in [(options, 5), ({}, 4)]:
        with dist_ckpt.CheckpointManager(folder / "run", **place) as manager:
            assert manager.restore(state := build(1)) == step
        assert train(state, range(step + 1, 9)) == whole


@pytest.mark.parametrize(
    "option", [{}, {"overlap_staging": True}, {"device_memory_budget": 1 << 30}], ids=str
)
def test_fsdp2_resumes_from_either_tier(rank, tmp_path, option):
    rank(resume_with_a_manager, tmp_path, torch.optim.AdamW, **option)


def test_an_8_bit_optimizer_does_too(rank, tmp_path):
    optimizers = pytest.importorskip("torchao.optim", exc_type=ImportError)
    rank(resume_with_a_manager, tmp_path, optimizers.AdamW8bit, overlap_staging=True)
