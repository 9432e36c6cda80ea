"""`export` of what trainers save on several ranks, and of a pretrained model."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import dist_ckpt
from tests.support.command import assert_same, run, snapshot
from tests.support.lightning_support import trainer_for
from tests.support.models import (
    TOKENS,
    folder_logits,
    folder_weights,
    logits,
    pretrained_folder,
    tiny_model,
)

pytestmark = pytest.mark.timeout(300)


def sharded(model, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, **options)
    return model


def train_with_fsdp2(rank, folder, variant):
    model = sharded(tiny_model(variant))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with dist_ckpt.CheckpointManager(folder / "run", every_steps=1) as manager:
        for step in (1, 2):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            manager.save(step, {"model": model, "optimizer": optimizer})
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=folder / "dcp")
    return logits(model)


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe"])
def test_an_fsdp2_run_and_stock_dcps_save_of_it(ranks, tmp_path, variant):
    tiny_model(variant).save_pretrained(tmp_path / "base")
    trained, _ = ranks(2).run(train_with_fsdp2, tmp_path, variant)
    assert not torch.allclose(trained, logits(tiny_model(variant)), atol=0.1)
    for source in ("run", "dcp"):
        out = tmp_path / f"from_{source}"
        run("export", tmp_path / source, out, "--config-from", tmp_path / "base")
        torch.testing.assert_close(folder_logits(out), trained, atol=1e-5, rtol=0)


class Tuner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_model("qwen3").train()

    def configure_model(self):
        if self.device_mesh is not None:
            sharded(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def train_with_lightning(rank, path, kind, is_stock):
    trainer, tuner = trainer_for(kind, 2, is_stock=is_stock), Tuner()
    trainer.fit(tuner, DataLoader(TOKENS))
    trainer.save_checkpoint(path)
    trainer.strategy.checkpoint_io.teardown()
    return logits(tuner.model)


@pytest.mark.parametrize(("kind", "is_stock"), [("fsdp", False), ("fsdp", True), ("ddp", True)])
def test_a_lightning_checkpoint(ranks, tmp_path, kind, is_stock):
    tiny_model("qwen3").save_pretrained(tmp_path / "base")
    trained, _ = ranks(2).run(train_with_lightning, tmp_path / "last.ckpt", kind, is_stock)
    assert not torch.allclose(trained, logits(tiny_model("qwen3")), atol=0.1)
    run("export", tmp_path / "last.ckpt", tmp_path / "out", "--config-from", tmp_path / "base")
    torch.testing.assert_close(folder_logits(tmp_path / "out"), trained, atol=1e-5, rtol=0)


def test_a_pretrained_model_comes_back_with_its_bits_and_its_tokenizer(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base, out = pretrained_folder(), tmp_path / "out"
    run("import", base, tmp_path / "start")
    run("export", tmp_path / "start", out, "--shard-size=100MB")
    assert_same(folder_weights(out), folder_weights(base))
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert snapshot(out)[name] == (base / name).read_bytes()

    tokenizer = AutoTokenizer.from_pretrained(out)
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    prompt = tokenizer("one, two, three, four,", return_tensors="pt")
    assert tokenizer.decode(model(**prompt).logits[0, -1].argmax()) == " five"
    assert torch.equal(logits(model), folder_logits(base, dtype=torch.float32))
