"""Lightning gets what the adapters do for subclasses, ties, modules and optimizers."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import dist_ckpt
from dist_ckpt import CheckpointLayoutError
from dist_ckpt.lightning import load_from_checkpoint
from tests.ranks.test_differential import MODULES, OPTIMIZERS, WIDTH
from tests.ranks.test_modules import CHANGES
from tests.ranks.test_rank_state import Both
from tests.support.helpers import needs_full_fsdp2, warnings_of
from tests.support.lightning_support import fit
from tests.support.subclasses import identical

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Combined(Both, torch.optim.Optimizer):
    def __init__(self, parameters):
        Both.__init__(self, *OPTIMIZERS["split"](parameters).parts)
        torch.optim.Optimizer.__init__(self, parameters, {"lr": 0.0})

    def step(self, closure):
        closure()
        super().step()


class Turns(OPTIMIZERS["turns"]):
    def step(self, closure):
        closure()
        super().step()


class Drawn(pl.LightningModule):
    def __init__(self, seed, module="plain", optimizer="AdamW", order=1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
        )
        MODULES[module](self.net) if module in MODULES else CHANGES[module](self.net[0])

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).sin().mean()

    def train_dataloader(self):
        return DataLoader(torch.eye(WIDTH)[:8], batch_size=4)

    def configure_optimizers(self):
        name, parameters = self.hparams.optimizer, [p for p in self.parameters() if p.requires_grad]
        if name == "groups":
            groups = [{"params": parameters[:1], "lr": 0.1}, {"params": parameters[1:]}]
            made = torch.optim.Adam(groups[:: self.hparams.order])
        else:
            made = (OPTIMIZERS | {"split": Combined, "turns": Turns})[name](parameters)
        return [made], [torch.optim.lr_scheduler.LambdaLR(made, lambda epoch: 0.5**epoch)]


class Hooked(Drawn):
    def on_load_checkpoint(self, checkpoint):
        pass


def resume(rank, path, kind, cls=Drawn, order=1, **parts):
    with torch.compiler.set_stance("force_eager"):
        steady = fit(kind, 3, model=cls(0, **parts)).lightning_module
        fit(kind, 1, model=cls(0, **parts)).save_checkpoint(path)
        resumed = fit(kind, 3, model=cls(1, order=order, **parts), resume=path).lightning_module
    assert identical(resumed.state_dict(), steady.state_dict())


@pytest.mark.parametrize("cls", [Drawn, Hooked])
@pytest.mark.parametrize(
    "module", ["NF4", "observed", "tied", "pruned", "spectral hook", "orthogonal"]
)
def test_modules(path, module, cls):
    resume(0, path, "single", cls, module=module, optimizer="AdamW8bit")
    saved = fit("single", 1, model=Drawn(0, module))
    saved.save_checkpoint(path)
    loaded = load_from_checkpoint(Drawn, path, seed=1)
    assert identical(loaded.state_dict(), saved.lightning_module.state_dict())


def test_groups_in_another_order(path):
    resume(0, path, "single", order=-1, optimizer="groups")


@needs_full_fsdp2
@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [("fsdp", "split"), ("fsdp", "AdamWFp8"), ("ddp", "turns"), ("ddp", "split")],
)
def test_optimizers(ranks, path, kind, optimizer):
    ranks(2).run(resume, path, kind, optimizer=optimizer)


def fit_zero(rank, path, epochs, source=None):
    trainer = fit("ddp", epochs, model=Drawn(int(bool(source)), optimizer="zero"), resume=source)
    assert isinstance(trainer.optimizers[0], ZeroRedundancyOptimizer)
    trainer.save_checkpoint(path)
    return trainer.lightning_module.state_dict()


def test_zero_redundancy_at_another_world_size(ranks, tmp_path, path):
    ranks(2).run(fit_zero, path, 1)
    resumed = ranks(1).run(fit_zero, tmp_path / "resumed", 2, path)[0]
    assert identical(resumed, ranks(2).run(fit_zero, tmp_path / "steady", 2)[0])


def test_the_pruning_callback_leaves_the_optimizer_its_state(path):
    pruning = ModelPruning("l1_unstructured", amount=0.5, use_lottery_ticket_hypothesis=False)
    saving = pl.callbacks.ModelCheckpoint(path.parent, filename="pruned")
    first = fit("single", 1, pruning, saving, model=Drawn(0))
    resumed = fit("single", 1, model=Drawn(1), resume=saving.best_model_path)
    assert identical(resumed.lightning_module.net[0].weight, first.lightning_module.net[0].weight)
    states = (trainer.optimizers[0].state_dict()["state"] for trainer in (resumed, first))
    assert identical(*states)


def test_ties_on_either_side(path):
    saved = fit("single", 1, model=Drawn(0, "tied"))
    saved.save_checkpoint(path)
    untied = fit("single", 1, model=Drawn(1), resume=path)
    assert identical(untied.lightning_module.state_dict(), saved.lightning_module.state_dict())
    (saved := fit("single", 1, model=Drawn(0))).save_checkpoint(path)
    tied = Drawn(1, "tied")
    with pytest.raises(CheckpointLayoutError, match=r"'net\.3\.weight' are tied.*strict_loading"):
        fit("single", 1, model=tied, resume=path)
    assert identical(tied.state_dict(), Drawn(1, "tied").state_dict())
    tied.strict_loading = False
    _, [warning] = warnings_of(fit, "single", 1, model=tied, resume=path)
    assert "net.3.weight" in warning
    assert identical(tied.net[3].weight, saved.lightning_module.net[3].weight)


class Positioned(Drawn):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["loader"] = {f"dp_rank_{dist.get_rank()}": 10 + dist.get_rank()}

    def on_load_checkpoint(self, checkpoint):
        self.position = checkpoint["loader"][f"dp_rank_{dist.get_rank()}"]


def resume_position(rank, path):
    fit("ddp", 1, model=Positioned(0)).save_checkpoint(path)
    return fit("ddp", 1, model=Positioned(1), resume=path).lightning_module.position


def test_a_hook_stores_each_ranks_own_key(ranks, path):
    assert ranks(2).run(resume_position, path) == [10, 11]


class Averaging(Drawn):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["means"] = {name: {"net.0.bias": torch.rand(2)} for name in (1, "1")}
        self.means = checkpoint["means"]

    def on_load_checkpoint(self, checkpoint):
        self.means = checkpoint["means"]


def test_a_hooks_tensors_may_have_one_dotted_key(path):
    (saved := fit("single", 1, model=Averaging(0))).save_checkpoint(path)
    resumed = fit("single", 1, model=Averaging(1), resume=path)
    assert identical(resumed.lightning_module.means, saved.lightning_module.means)


def test_the_tie_in_the_first_releases_checkpoint_fills_an_untied_model():
    from tests.ranks.test_frozen import DATA
    from tests.support import frozen

    module = frozen.Module()
    module.net["head"].weight = nn.Parameter(torch.zeros(5, 4))
    dist_ckpt.load({"state_dict": module}, DATA / "format_1_lightning")
    assert identical(module.net.state_dict(), frozen.run_state(0, 2)["model"].state_dict())
