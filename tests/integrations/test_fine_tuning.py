"""A real pretrained model is fine-tuned under FSDP2, killed, and resumed on more ranks."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import CheckpointManager, RunFolder
from tests.support.helpers import needs_full_fsdp2
from tests.support.ranks import DIED, Ranks

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, KILLED_AT = 7, 4
SUBJECTS = ["film", "meal", "book", "trip", "concert", "hotel", "lecture"]
VERDICTS = ["dreadful", "wonderful", "boring", "superb", "awful", "delightful"]


def build(pretrained, seed):
    import transformers  # Only the ranks pay for this import.

    torch.manual_seed(seed)
    model = transformers.BertForSequenceClassification.from_pretrained(pretrained)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.bert.encoder.layer, model):
        fully_shard(part, mesh=mesh)
    # Without dropout, whose masks would depend on the world size.
    return model.eval(), transformers.AutoTokenizer.from_pretrained(pretrained)


def loss_of(model, tokenizer, step):
    rank, size = dist.get_rank(), dist.get_world_size()
    texts = [f"The {SUBJECTS[step - 1]} was {verdict}." for verdict in VERDICTS]
    inputs = tokenizer(texts[rank::size], padding=True, return_tensors="pt")
    return model(**inputs, labels=torch.arange(len(texts))[rank::size] % 2).loss


def fine_tune(rank, pretrained, folder, seed, *, every_steps=100, is_killed=False):
    model, tokenizer = build(pretrained, seed)
    # The default eps would blow up rounding in gradients that are zero but for it.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.3, STEPS)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    losses = {}
    with CheckpointManager(folder, every_steps=every_steps, keep_last=1) as manager:
        for step in range((manager.restore(state) or 0) + 1, STEPS + 1):
            loss = loss_of(model, tokenizer, step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            dist.all_reduce(total := loss.detach())
            losses[step] = total.item() / dist.get_world_size()
            if is_killed and step == KILLED_AT:
                manager.wait()
                # A forward pass without a backward one leaves FSDP2's root unsharded.
                with torch.no_grad():
                    loss_of(model, tokenizer, step)
            manager.save(step, state)
            if is_killed and step == KILLED_AT:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)  # In the middle of that save.
    weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    return losses, weights if rank == 0 else None


@needs_full_fsdp2
@pytest.mark.timeout(480)  # The first run downloads the model.
def test_a_killed_run_resumes_on_three_ranks_and_matches(ranks, tmp_path):
    pretrained = snapshot_download(
        MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
    )
    with Ranks(2) as doomed:
        doomed.start(fine_tune, pretrained, tmp_path / "whole", 0)
        [(is_done, result), _] = doomed.collect(240)
        assert is_done, result
        doomed.start(fine_tune, pretrained, tmp_path / "run", 0, every_steps=2, is_killed=True)
        assert doomed.collect(240) == [(False, DIED)] * 2
    found = [(saved.step, saved.status) for saved in RunFolder(tmp_path / "run").scan()]
    assert found == [(2, "committed"), (4, "unfinished")]

    world = ranks(3)
    world.start(fine_tune, pretrained, tmp_path / "run", 1, every_steps=STEPS)
    [(is_done, resumed), _, _] = world.collect(240)

    assert is_done, resumed
    (losses, weights), (resumed_losses, resumed_weights) = result, resumed
    assert losses[STEPS] < losses[1] - 0.02
    assert resumed_losses == pytest.approx({n: losses[n] for n in range(3, STEPS + 1)}, abs=1e-5)
    # One step moves a weight by up to 1e-4.
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=5e-6)
    assert [saved.step for saved in RunFolder(tmp_path / "run").scan()] == [STEPS]
