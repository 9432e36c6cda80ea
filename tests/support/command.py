"""Runs the dist-ckpt command in this process, and makes checkpoints for it."""

import json
import os
import sys
from pathlib import Path

import torch
from typer.testing import CliRunner

import dist_ckpt
from dist_ckpt import ShardedObject
from dist_ckpt.testing.samples import flat_slabs, same_bits, slabs, values
from dist_ckpt.tools.cli import app
from tests.support.helpers import whole

FOREIGN = Path(__file__).parents[1] / "data" / "foreign"
FIXTURES = sorted(file.parent.name for file in FOREIGN.glob("*/expected.safetensors"))
MEGATRON = FOREIGN / "mcore_0_16_torch_dist_tp2pp2" / "checkpoint"
COMMAND = [sys.executable, "-m", "dist_ckpt.tools"]


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert code in (None, result.exit_code), result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout, parse_constant=int)


def refused(*arguments, code=2):
    """The one line that a command prints for bad input."""
    result = run(*arguments, code=code)
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert not result.stdout
    return line


def fixture(name):
    expected = json.loads((FOREIGN / name / "expected.json").read_text())
    return FOREIGN / name / expected["checkpoint_dir"]


def sample_tensors(step=0):
    """With --memory 1MB, the first three take several pieces each."""
    shapes = {
        "model.rows": ((301, 250), torch.float32),
        "model.columns": ((3, 200, 210), torch.bfloat16),
        "model.long": ((1, 70_001), torch.int16),
        "model.flat": ((5, 7, 11), torch.float64),
        "model.mask": ((13,), torch.bool),
        "model.fp8": ((6, 3), torch.float8_e4m3fn),
        "optim.count": ((), torch.int64),
        "optim.empty": ((0, 4), torch.float32),
    }
    return {key: values(key, shape, dtype, step) for key, (shape, dtype) in shapes.items()}


def save_sample(path, step=0, **options):
    tensors = sample_tensors(step)
    state = {key: whole(key, tensor) for key, tensor in tensors.items()}
    state["model.rows"] = slabs("model.rows", tensors["model.rows"], 0, [100, 101])
    state["model.columns"] = slabs("model.columns", tensors["model.columns"], 2, [70, 140])
    state["model.flat"] = flat_slabs("model.flat", tensors["model.flat"], [100])
    state["rng"] = [ShardedObject("rng", {"seed": step + n}, (2,), (n,)) for n in range(2)]
    dist_ckpt.save(state | {"step": step, "optim": {"lr": 0.5}}, path, **options)
    return path


def save_plain(path, tensors, **common):
    dist_ckpt.save({key: whole(key, tensor) for key, tensor in tensors.items()} | common, path)
    return path


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not same_bits(actual[key], expected[key])] == []


def assert_holds(path, expected, **options):
    assert_same(dist_ckpt.load_plain_tensors(path, **options), expected)


def snapshot(folder):
    """Every file below a folder with its bytes, and every folder."""
    return {
        os.path.relpath(entry, folder): entry.is_file() and entry.read_bytes()
        for entry in Path(folder).rglob("*")
    }
