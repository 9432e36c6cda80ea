"""Describes what users can rely on, as one line of JSON for each name, flag and output.

`released_surface.json` is this description of release 0.1.0 (commit 094c79c). To pin a later
release, install it, and run this file from outside the checkout with its output sent there.
"""

import ast
import enum
import functools
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import typing
from pathlib import Path

import torch
from typer.main import get_command
from typer.testing import CliRunner

import dist_ckpt
from dist_ckpt.tools.cli import app

STRATEGIES = ("fsspec", "safetensors", "torch_dist", "torch_save", "zarr")
MODULES = [
    *(
        f"dist_ckpt.{name}"
        for name in ("dist_checkpointing", "tools", "lightning", "megatron", "testing")
    ),
    *(f"dist_ckpt.strategies.{name}" for name in STRATEGIES),
    "dist_ckpt.dcp",
    "dist_ckpt.huggingface",
]
# The metadata of an installed release names these.
ENTRY_POINTS = [
    ("dist_ckpt.tools.cli", "main"),
    *((f"dist_ckpt.strategies.{name}", "register") for name in STRATEGIES),
]
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__", "__getitem__"}


def parameters(function):
    """Such as `["a", "b=1", "*rest", ":c=2", "**more"]`; a colon marks keyword-only."""
    marks = {"POSITIONAL_ONLY": "/", "VAR_POSITIONAL": "*", "KEYWORD_ONLY": ":"}
    marks["VAR_KEYWORD"] = "**"
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        default = re.sub(r" at 0x\w+", "", default)
        described.append(marks.get(parameter.kind.name, "") + parameter.name + default)
    return described


def _is_ours(cls):
    return cls.__module__.startswith("dist_ckpt")


@functools.cache
def _declared(cls):
    """The names in a class's body, and those that its methods assign on `self`."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "self"
    }
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def describe_class(name, cls, wanted=()):
    """Members that come from other libraries' classes are left out, unless they are `wanted`."""
    bases = [b for b in cls.__mro__[1:] if not _is_ours(b) or b.__name__ in dist_ckpt.__all__]
    bases = [base.__name__ for base in bases if base.__module__ not in ("abc", "typing")]
    found = {name: {"has": [base for base in bases if base != "object" and base[0] != "_"]}}
    found[name]["abstract"] = sorted(getattr(cls, "__abstractmethods__", ()))
    ours = {member for base in cls.__mro__ if _is_ours(base) for member in _declared(base)}
    if issubclass(cls, enum.Enum):
        return found | {f"{name}.{item.name}": {"is": item.value} for item in cls}
    if ours & {"__init__", "__new__"}:
        found[name]["parameters"] = parameters(cls)
    inherited = {member for member in dir(cls) if f"{name}.{member}" in wanted}
    for member in sorted(ours | inherited):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        value = getattr(cls, member, None)
        if member in PROTOCOLS:
            found[f"{name}.{member}"] = {}  # Python passes their arguments by position.
        elif inspect.isfunction(value) or inspect.ismethod(value):
            found[f"{name}.{member}"] = {"parameters": parameters(value)}
        else:
            found[f"{name}.{member}"] = {"is": "attribute"}
    return found


def describe_names(wanted=()):
    found = {"dist_ckpt": {"has": sorted(dist_ckpt.__all__)}}
    for module in map(importlib.import_module, MODULES):
        for attribute in getattr(module, "__all__", ()):
            name = f"{module.__name__}.{attribute}".removeprefix("dist_ckpt.")
            name = name.removeprefix("dist_checkpointing.")
            value = getattr(module, attribute)
            if typing.get_origin(value):  # Another name for a type.
                found[name] = {}
            elif inspect.isclass(value):
                found |= describe_class(name, value, wanted)
            else:
                found[name] = {"parameters": parameters(value)} if callable(value) else {}
    for module, name in ENTRY_POINTS:
        function = getattr(importlib.import_module(module), name)
        found[f"{module}:{name}"] = {"parameters": parameters(function)}
    return found


def describe_flags():
    root = get_command(app)
    found = {}
    for name, command in {"": root, **root.commands}.items():
        name = f"dist-ckpt {name}".strip()
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        found[name] = {
            "parameters": [f"{n}{'' if p.required else '=None'}" for n, p in enumerate(arguments)]
            + [f":{p.opts[0]}" for p in options if p.required]
        }
        for option in options:
            takes = "nothing" if option.is_flag else "many" if option.multiple else "one"
            for flag in (*option.opts, *option.secondary_opts):
                found[f"{name} {flag}"] = {"is": [takes, option.default]}
    return found


RUNS = [
    "--version",
    "-h",
    "--help",
    "no-such-command",
    "inspect run/step-1 --json",
    "inspect run/step-1 w --json",
    "inspect run/step-1 no-such-key",
    "inspect nothing",
    "inspect cut --json",
    "verify run/step-1 --json",
    "verify cut --json",
    "diff run/step-1 run/step-1 --json",
    "diff run/step-1 run/step-2 --json",
    "convert run/step-1 out.safetensors --json",
    "convert run/step-1 out.safetensors",
    "convert cut out.pt",
    "convert run/step-1 out.safetensors/below/a-file",
    "reshard run/step-1 resharded --shards 2 --json",
    "reshard run/step-1 --shards 2 --dry-run --json",
    "ls run --json",
    "prune run",
    "prune run --keep-last 1 --dry-run --json",
]

BUG = """
import sys
from dist_ckpt.tools.cli import main
sys.argv[1:] = ["--version"]
sys.stdout = type("Broken", (), {"write": lambda *_: 1 / 0, "flush": lambda _: None})()
main()
"""


def json_fields(value, path=""):
    """The path and type of each value, such as `.steps[].step:int`."""
    if isinstance(value, dict) and value:
        return {f for key, item in value.items() for f in json_fields(item, f"{path}.{key}")}
    if isinstance(value, list) and value:
        return {field for item in value for field in json_fields(item, f"{path}[]")}
    return {f"{path}:{type(value).__name__}"}


def describe_runs():
    """Runs the command in the current directory, which must be empty."""
    for step, location in enumerate(["cut", "run/step-1", "run/step-2"]):
        state = {
            "w": dist_ckpt.ShardedTensor.from_rank_offsets("w", torch.full((4, 2), step / 2)),
            "rng": dist_ckpt.ShardedObject("rng", step, (1,), (0,)),
            "step": step,
        }
        dist_ckpt.save(state, location, metrics={"loss": 0.5})
    for file in Path("cut").rglob("*.distcp"):
        file.write_bytes(b"")
    found = {}
    for line in RUNS:
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        found[f"$ {line}"] = {"is": result.exit_code}
        if "--json" in line:
            found[f"$ {line}"]["has"] = sorted(json_fields(json.loads(result.stdout)))
    for name, arguments in {
        "python -m dist_ckpt.tools --version": ["-m", "dist_ckpt.tools", "--version"],
        "(a bug)": ["-c", BUG],
    }.items():
        done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=60)
        found[f"$ {name}"] = {"is": done.returncode}
    return found


def _accepts_the_same_calls(old, new):
    added = [parameter for parameter in new if parameter not in old]
    positional = [parameter for parameter in old if not parameter.startswith((":", "**"))]
    return (
        [parameter for parameter in new if parameter in old] == old
        and new[: len(positional)] == positional
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


RULES = {
    "is": lambda old, new: old == new,
    "has": lambda old, new: set(old) <= set(new),
    "abstract": lambda old, new: set(new) <= set(old),
    "parameters": _accepts_the_same_calls,
}


def breaks(released, current):
    """A line for each way in which `current` would break a user of `released`."""
    lines = [f"{name} is gone" for name in released if name not in current]
    for name in released.keys() & current.keys():
        for rule, old in released[name].items():
            new = current[name].get(rule)
            if new is None or not RULES[rule](old, new):
                lines.append(f"{name}: {rule} {old} became {new}")
    return sorted(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        parts = {"names": describe_names(), "flags": describe_flags(), "runs": describe_runs()}
    blocks = [
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in part.items())
        + "\n}"
        for title, part in parts.items()
    ]
    print("{\n" + ",\n".join(blocks) + "\n}")
