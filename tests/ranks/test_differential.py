"""A resumed run against the uninterrupted one, for drawn modules, wrappers, optimizers and layouts.

`torch.save` is the control, which shows that the runs can be repeated at all.
"""

import copy
import io
import os
import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import parametrizations, prune

import dist_ckpt
from tests.ranks.test_adapters import mesh_of
from tests.ranks.test_optimizers import Odd, TakingTurns
from tests.ranks.test_rank_state import Both
from tests.support.helpers import needs_full_fsdp2
from tests.support.subclasses import identical

pytest.importorskip("torchao", exc_type=ImportError)
DRAWS = int(os.environ.get("DIST_CKPT_DRAWS", 60))
WIDTH = 64


def tie(model):
    model[3].weight = model[0].weight


def freeze(model):
    model[0].requires_grad_(False)


def normalize(model):
    model[2] = nn.BatchNorm1d(WIDTH)


def observe(model):
    from torch.ao import quantization

    model[3].qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)


def quantize(model):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach(), 64, 16), False)


MODULES = {
    "plain": lambda model: None,
    "tied": tie,
    "frozen": freeze,
    "batch norm": normalize,
    "pruned": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "weight norm": lambda model: parametrizations.weight_norm(model[0]),
    "observed": observe,
    "NF4": quantize,
    "bfloat16": nn.Module.bfloat16,
}
WRAPPERS = {
    "none": lambda layer: layer,
    "recomputed": checkpoint_wrapper,
    "compiled": partial(torch.compile, backend="eager"),
}


def low_bit(name, parameters):
    import torchao.optim

    return getattr(torchao.optim, name)(parameters)


def split(parameters):
    matrices, others = ([p for p in parameters if (p.ndim == 2) is flag] for flag in (True, False))
    return Both(optim.Adam(matrices), optim.RMSprop(others))


OPTIMIZERS = {
    **{n: getattr(optim, n) for n in ("AdamW", "NAdam", "RAdam", "Adafactor", "ASGD", "Rprop")},
    **{name: partial(low_bit, name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
    "momentum": partial(optim.SGD, momentum=0.9),
    "groups": lambda ps: optim.Adam([{"params": ps[1::2], "lr": 0.1}, {"params": ps[::2]}]),
    "split": split,
    "odd": Odd,
    "zero": partial(ZeroRedundancyOptimizer, optimizer_class=optim.Adam, lr=0.01),
    "turns": TakingTurns,
}
LAYOUTS = {"alone": 1, "ddp": 2, "fsdp": 2, "uneven fsdp": 3}


def can_train(module, optimizer, layout):
    """What torch itself cannot run is not drawn."""
    if "fsdp" in layout:
        is_whole = optimizer in ("zero", "turns", "odd", "Rprop", "Adafactor")
        is_whole = is_whole or module in ("pruned", "observed", "NF4")
        return not is_whole
    is_odd = module == "bfloat16" and optimizer == "odd"
    return not is_odd and (module, layout) not in (("NF4", "ddp"), ("observed", "ddp"))


def draw(count):
    generator, cases = random.Random(11), []
    while len(cases) < count:
        case = [generator.choice(list(table)) for table in (MODULES, WRAPPERS, OPTIMIZERS, LAYOUTS)]
        if can_train(case[0], *case[2:]):
            cases.append((*case, generator.choice(["save", "async", "manager"])))
    return cases


def build(seed, module, wrapper, optimizer, layout):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    MODULES[module](model)
    model[3] = WRAPPERS[wrapper](model[3])
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif "fsdp" in layout:
        fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    made = OPTIMIZERS[optimizer]([p for p in model.parameters() if p.requires_grad])
    state = {"model": model, "optimizer": made}
    if isinstance(made, optim.Optimizer):
        state["schedule"] = optim.lr_scheduler.ExponentialLR(made, 0.8)
    return state


def train(state, steps):
    model = state["model"]
    for step in steps:
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(batch.to(next(model.parameters()).dtype)).sin().mean().backward()
        state["optimizer"].step()
        if "schedule" in state:
            state["schedule"].step()
    return model.state_dict()


def through_torch(saved, fresh):
    """Each rank's own file, which suits every layout as long as that stays the same."""
    for key, value in saved.items():
        if isinstance(value, ZeroRedundancyOptimizer):
            value, target = value.optim, fresh[key].optim
        else:
            target = fresh[key]
        torch.save(value.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def compare(rank, path, *case):
    *parts, call = case
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", dist_ckpt.CheckpointWarning)
        steady, resumed, control = (build(seed, *parts) for seed in range(3))
        train(steady, range(3))
        if call == "manager":
            with dist_ckpt.CheckpointManager(path, persistent=False) as manager:
                manager.save(3, steady)
                assert manager.restore(resumed) == 3
        else:
            if request := dist_ckpt.save(steady, path, async_sharded_save=call == "async"):
                request.execute_sync()
            dist_ckpt.load(copy.copy(resumed), path, strict="raise_all")
        assert identical(resumed["model"].state_dict(), steady["model"].state_dict())
        through_torch(steady, control)
        ours, theirs, expected = (train(s, range(3, 6)) for s in (resumed, control, steady))
    return identical(ours, expected), identical(theirs, expected)


@needs_full_fsdp2
@pytest.mark.parametrize("case", draw(DRAWS), ids=", ".join)
def test_a_resumed_run_is_the_uninterrupted_one(ranks, path, case):
    ours, control = zip(*ranks(LAYOUTS[case[3]]).run(compare, path, *case), strict=True)
    assert all(ours)
    # torch rebuilds a deque without its limit, and casts all state to the parameter's dtype.
    assert all(control) or case[2] in ("odd", "zero") or case[0] == "bfloat16"
