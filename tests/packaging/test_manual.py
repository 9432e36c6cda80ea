"""The manual says what the code does: its signatures match, and its first examples run."""

import enum
import inspect
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import torch

import dist_ckpt
from tests.packaging.surface import MODULES
from tests.support.command import run

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def documented_signatures():
    """By name below `dist_ckpt`, the parameters as the API page writes them."""
    text = "".join(blocks("docs/api.md", "text"))
    found = re.findall(r"^([\w.]+)\((.*?)\)$", text, re.MULTILINE | re.DOTALL)
    assert len(found) == len(re.findall(r"^\S", text, re.MULTILINE))
    return {name: re.findall(r"[^,\s]+", parameters) for name, parameters in found}


def written(default):
    if default is torch.empty:
        return "torch.empty"
    return repr(default.value if isinstance(default, enum.Enum) else default).replace("'", '"')


def actual_signature(name):
    signature = inspect.signature(pkgutil.resolve_name(f"dist_ckpt.{name}"))
    defaults = {n: p.default for n, p in signature.parameters.items() if p.default is not p.empty}
    bare = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    words = re.findall(r"[^,\s]+", str(inspect.Signature(bare))[1:-1])
    return [f"{word}={written(defaults[word])}" if word in defaults else word for word in words]


def comparable(parameters):
    """Keyword-only parameters may come in any order."""
    star = next((n for n, word in enumerate(parameters) if word[0] == "*"), len(parameters))
    return parameters[:star], sorted(parameters[star:])


@pytest.mark.parametrize("name", documented_signatures())
def test_a_signature_on_the_api_page_is_that_of_the_code(name):
    actual = actual_signature(name)
    assert comparable(documented_signatures()[name]) == comparable(actual)


def test_every_public_function_has_its_signature_on_the_api_page():
    functions = {
        f"{module.__name__}.{name}".removeprefix("dist_ckpt.").removeprefix("dist_checkpointing.")
        for module in map(pkgutil.resolve_name, MODULES)
        for name in getattr(module, "__all__", ())
        if inspect.isfunction(getattr(module, name))
    }
    assert "save" in functions
    assert functions <= documented_signatures().keys()


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_as_in_the_readme(steps):
    """The weight at the end, and how many steps this run took."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    taken = []

    def train_one_step():
        model.weight.grad = model.weight.detach().cos()
        optimizer.step()
        taken.append(1)

    names = {"model": model, "optimizer": optimizer, "train_one_step": train_one_step}
    exec(blocks("README.md", "python")[0], names | {"steps": steps})
    return model.weight.tolist(), len(taken)


def test_the_readmes_loop_saves_its_last_step_and_resumes(elsewhere):
    weight, taken = train_as_in_the_readme(510)
    assert taken == 510
    assert [saved.step for saved in dist_ckpt.RunFolder("runs/gpt").scan()] == [500, 510]
    assert train_as_in_the_readme(510) == (weight, 0)


def test_the_readmes_shards_and_commands_work(elsewhere):
    _, snippet = blocks("README.md", "python")
    weight = torch.arange(6.0).reshape(2, 3)
    columns = [
        dist_ckpt.ShardedTensor.from_rank_offsets("w", torch.zeros(2, 1), (1, n, 3))
        for n in range(3)
    ]
    names = {"weight": weight, "tp_rank": 0, "tp_size": 1, "dp_rank": 0}
    names["w_in_any_other_layout"] = columns
    exec(snippet, names)
    assert names["state"]["step"] == 10
    assert torch.equal(torch.cat(names["state"]["w"], 1), weight)

    _, commands = blocks("README.md", "bash")
    for program, *arguments in map(shlex.split, commands.splitlines()):
        assert program == "dist-ckpt"
        run(*arguments)
    assert torch.equal(dist_ckpt.load_plain_tensors("exported")["w"], weight)


def test_the_example_of_the_concepts_page_reshards(elsewhere):
    [snippet], names = blocks("docs/concepts.md", "python"), {}
    exec(snippet, names)
    assert names["state"]["step"] == 10
    assert torch.equal(torch.cat([names["left"], names["right"]], 1), names["weight"])
