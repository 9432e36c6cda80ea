"""One rank of a training run. run.py starts it under torchrun."""

import argparse
import json
from pathlib import Path

import checkpoint
import torch
import torch.distributed as dist
from model import CONTEXT, VOCABULARY, WIDTH, Stage
from parallel import Layout
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Adam

BATCH = 16


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Rows that count up by 1, 2 or 3, and their next tokens. The step alone decides them."""
    generator = torch.Generator().manual_seed(step)
    start = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    stride = torch.randint(1, 4, (BATCH, 1), generator=generator)
    rows = (start + stride * torch.arange(CONTEXT + 1)) % VOCABULARY
    return rows[:, :-1], rows[:, 1:]


def train_step(model: Stage, optimizer: Adam, step: int) -> float | None:
    """Pass one batch down the pipeline and back. Only the last stage knows the loss."""
    layout = model.layout
    before, after = dist.get_rank() - layout.tp, dist.get_rank() + layout.tp
    optimizer.zero_grad()

    inputs, targets = batch(step)
    if not layout.is_first_stage:
        inputs = torch.empty(BATCH, CONTEXT, WIDTH)
        dist.recv(inputs, before)
        inputs.requires_grad_()
    outputs = model(inputs)

    loss = None
    if layout.is_last_stage:
        loss = F.cross_entropy(outputs.flatten(0, 1), targets.flatten())
        loss.backward()
    else:
        dist.send(outputs.detach(), after)
        gradient = torch.empty_like(outputs)
        dist.recv(gradient, after)
        outputs.backward(gradient)
    if not layout.is_first_stage:
        dist.send(inputs.grad, before)

    optimizer.step()
    return None if loss is None else loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, required=True, help="ranks in each pipeline stage")
    parser.add_argument("--seed", type=int, required=True, help="for the initial weights")
    parser.add_argument("--steps", type=int, required=True, help="the last step")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--losses", type=Path, required=True, help="a JSON file to write")
    parser.add_argument("--save-at", type=int, help="save after this step")
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    layout = Layout.create(args.tp)
    # The ranks of a stage share a seed, so that their replicated parameters start equal.
    torch.manual_seed(args.seed * layout.pp + layout.pp_rank)
    model = Stage(layout)
    optimizer = Adam(model.parameters(), lr=3e-3)
    done = checkpoint.restore(model, optimizer, args.checkpoint) if args.resume else 0

    losses = {}
    with checkpoint.open_writer() as writer:  # Leaving the block commits what is still pending.
        for step in range(done + 1, args.steps + 1):
            losses[step] = train_step(model, optimizer, step)
            if step == 1 and args.save_at:  # Adam has no state before its first step.
                checkpoint.warm_up(writer, model, optimizer)
            if step == args.save_at:
                checkpoint.save(writer, model, optimizer, args.checkpoint)
            writer.poll()

    if layout.is_last_stage and layout.tp_rank == 0:
        args.losses.write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
