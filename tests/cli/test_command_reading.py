"""dist-ckpt inspect, verify and diff."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import ShardedObject, tools
from dist_ckpt.testing.samples import flat_slabs, slab, values
from tests.support.command import (
    FIXTURES,
    MEGATRON,
    assert_holds,
    fixture,
    refused,
    run,
    run_json,
    sample_tensors,
    save_plain,
    save_sample,
)
from tests.support.helpers import count_reads, data_files, flip


def words(text):
    return [line.split() for line in text.splitlines()]


def test_inspect_reads_no_tensor_data(path, monkeypatch):
    save_sample(path)
    reads = count_reads(monkeypatch)
    found = run_json("inspect", path)
    assert sum(reads) < 30_000
    files = [file for file in path.rglob("*") if file.is_file()]
    assert (found["files"], found["nbytes"]) == (len(files), sum(f.stat().st_size for f in files))
    assert found["parameters"] == sum(tensor.numel() for tensor in sample_tensors().values())
    assert (found["format"], found["complete"], found["foreign"]) == ("torch_dist", True, False)
    columns = found["tensors"]["model.columns"]
    assert (columns["dtype"], columns["shape"]) == ("bfloat16", [3, 200, 210])
    assert columns["grid"] == [1, 1, 3]
    assert columns["chunks"][1] == {"offsets": [0, 0, 70], "sizes": [3, 200, 70]}
    assert found["tensors"]["model.flat"]["grid"] is None
    assert (found["objects"], found["common"]) == ({"rng": 2}, {"step": 0, "optim": {"lr": 0.5}})


def test_inspect_folds_layers_and_escapes_keys(path):
    tensors = {f"layers.{n}.w": torch.ones(3 if n == 11 else 2) for n in range(12)}
    save_plain(path, tensors | {"[red]\x1b[2J": torch.ones(())}, best=math.nan, t=torch.ones(2))
    lines = words(run("inspect", path).stdout)
    assert ["{0..10}.w", "[2]", "float32", "1"] in lines
    assert ["11.w", "[3]", "float32", "1"] in lines
    assert ["[red]\\x1b[2J", "[]", "float32", "1"] in lines
    assert run_json("inspect", path)["common"] == {"best": "nan", "t": "tensor float32 [2]"}


def test_inspect_draws_one_tensor(path):
    dist_ckpt.save({"w": flat_slabs("w", torch.ones(4, 6), [8])}, path)
    assert (
        """
  0     2     6
0 +-----------+
  |  #0       |
1 +-----+-----+
  |  #1 |  #2 |
2 +-----+-----+
  |  #3       |
4 +-----------+
"""
        in run("inspect", path, "w").stdout
    )
    assert "the nearest are w" in refused("inspect", path, "ww")


@pytest.mark.parametrize("name", FIXTURES)
def test_foreign_checkpoints(name):
    assert ["complete", "yes"] in words(run("inspect", fixture(name)).stdout)
    for key in list(run_json("inspect", fixture(name))["tensors"])[:1]:
        assert key in run("inspect", fixture(name), key).stdout
    found = run_json("verify", fixture(name))
    assert found["unchecked"] or (fixture(name) / "integrity.json").exists()


def test_missing_and_short_files_and_holes(path, tmp_path):
    first, second = data_files(save_sample(path))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    for command in ("inspect", "verify"):
        problems = run_json(command, path, code=1)["problems"]
        assert f"{first} is missing" in problems
        assert any(line.startswith(f"{second} is cut short") for line in problems)
    refused("convert", path, tmp_path / "out", code=4)

    holed = tmp_path / "holed"
    dist_ckpt.save({"w": slab("w", torch.ones(4), 0, 0, 3)}, holed, validate_access_integrity=False)
    for command in ("inspect", "verify"):
        assert "'w' has no stored chunk for region [3:4]" in run(command, holed, code=1).stdout
    assert "is incomplete" in refused("convert", holed, tmp_path / "out.pt", code=4)
    assert "is incomplete" in refused("diff", holed, holed, code=4)


def test_verify_names_every_damaged_key(path):
    save_plain(path, {f"t{n}": values(f"t{n}", (100,)) for n in range(40)})
    for file in data_files(path):
        content = file.read_bytes()
        for key in ("t3", "t17", "t39"):
            if (start := content.find(values(key, (100,)).numpy().tobytes())) >= 0:
                flip(file, start)
    problems = run_json("verify", path, code=1)["problems"]
    assert [line.split("'")[1] for line in problems] == ["t3", "t17", "t39"]


def test_verify_covers_the_bytes_around_the_values(path):
    # Some of these end their values just before a checksum's block ends.
    for length in range(65_000, 65_400, 100):
        save_plain(path, {"w": torch.zeros(length, dtype=torch.uint8)})
        flip(data_files(path)[0], -1)
        assert not tools.verify(path).ok


def test_verify_checks_foreign_crcs(path):
    shutil.copytree(MEGATRON, path)
    file = sorted(path.glob("*.distcp"))[0]
    flip(file, file.read_bytes().index(b"archive/data/0") + 80)
    assert file.name in run("verify", path, code=1).stdout


def test_verify_finds_nan_on_request(path, tmp_path):
    large = torch.zeros(100_000)
    large[[5, -1]] = torch.tensor([math.nan, -math.inf])
    eight = torch.tensor([1, math.nan]).to(torch.float8_e4m3fn)
    save_plain(path, {"large": large, "eight": eight, "high": torch.full((9,), 3e38)})
    assert run("verify", path).stdout.startswith("OK")
    assert run_json("verify", path, "--finite", "--memory", "1MB", code=1)["problems"] == [
        "'large' holds 2 NaN or Inf values",
        "'eight' holds 1 NaN or Inf value",
    ]
    save_file({"w": large}, tmp_path / "w.safetensors")
    assert "not checked: safetensors" in run("verify", tmp_path / "w.safetensors").stdout


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_any_damage_gives_one_line_or_the_right_values(tmp_path, backend):
    tensors = {"a": values("a", (5, 3)), "b": values("b", (4,), torch.int16)}
    tools.convert(save_plain(tmp_path / "plain", tensors, step=1), tmp_path / "source", backend)
    files = sorted(file for file in (tmp_path / "source").rglob("*") if file.is_file())

    @settings(max_examples=25)
    @given(st.sampled_from(files), st.integers(0, 9999), st.binary(max_size=4), st.booleans())
    def check(file, position, data, cut):
        saved = file.read_bytes()
        start = position % len(saved)
        file.write_bytes(saved[:start] + data + (b"" if cut else saved[start + len(data) :]))
        try:
            result = run(
                "convert", tmp_path / "source", tmp_path / "out.pt", "--overwrite", code=None
            )
            if result.exit_code:
                assert len(result.stderr.splitlines()) == 1
                assert run("verify", tmp_path / "source", code=None).exit_code
            else:
                assert_holds(tmp_path / "out.pt", tensors)
        finally:
            file.write_bytes(saved)

    check()


def test_diff_gives_the_largest_difference_of_each_key(tmp_path):
    base = torch.linspace(0, 1, 100_000)
    moved = base.clone()
    moved[[0, -1]] += torch.tensor([0.25, 0.5])
    special = torch.tensor([math.nan, math.inf, 0.0])
    pairs = {
        "moved": (base, moved),
        "special": (special, torch.tensor([-math.nan, math.inf, -0.0])),
        "lone nan": (special, special.roll(1)),
        "cast": (base, base.double()),
        "rounded": (base, base.bfloat16()),
        "shape": (base, base.view(2, -1)),
        "huge": (torch.tensor([2**62]), torch.tensor([2**62 + 1])),
        "complex": (torch.tensor([1j]), torch.tensor([3 + 5j])),
    }
    a = save_plain(tmp_path / "a", {key: pair[0] for key, pair in pairs.items()} | {"a": base})
    b = save_plain(tmp_path / "b", {key: pair[1] for key, pair in pairs.items()} | {"b": base})
    keys = tools.diff(a, b, rtol=0.01, memory="1MB").keys
    assert {key: (entry.status, entry.largest) for key, entry in keys.items()} == {
        "moved": ("different", 0.5),
        "special": ("equal", 0),
        "lone nan": ("different", math.inf),
        "cast": ("equal", 0),
        "rounded": ("close", (base - base.bfloat16()).abs().max().item()),
        "shape": ("different", None),
        "huge": ("different", 1),
        "complex": ("different", 5),
        "a": ("only in A", None),
        "b": ("only in B", None),
    }
    assert ["moved", "different", "0.5", "2", "of", "100,000", "differ"] in words(
        run("diff", a, b, code=1).stdout
    )
    assert run_json("diff", a, b, code=1)["keys"]["lone nan"]["largest"] == "inf"
    run("diff", a, b, "--include", "moved", "--atol", "0.5")
    run("diff", a, b, "--include", "moved", "--atol", "0.49", code=1)
    run("diff", a, b, "--include", "lone nan", "--atol", "1e300", "--rtol", "1e300", code=1)
    assert "not negative" in refused("diff", a, b, "--atol", "-1")


def test_diff_compares_objects_and_common_state(tmp_path):
    def save(folder, seed, **common):
        rng = ShardedObject("rng", {"state": torch.tensor([seed]), "kind": "x"}, (1,), (0,))
        dist_ckpt.save({"rng": rng, "best": math.nan, **common}, tmp_path / folder)
        return tmp_path / folder

    a = save("a", 1, step=5, optim={"lr": 0.1, "betas": (0.9, 0.99)}, name="a", gone=[])
    b = save("b", 3, step=6, optim={"lr": 0.1001, "betas": [0.9, 0.99]}, name=None)
    keys = tools.diff(a, b, rtol=0.5).keys
    assert {key: entry.status for key, entry in keys.items() if entry.status != "equal"} == {
        "rng/shard_0_1.state": "different",
        "step": "different",
        "optim.lr": "close",
        "name": "different",
        "gone": "only in A",
    }
    assert "5 against 6" in run("diff", a, b, code=1).stdout


def test_absurd_nesting_is_refused(path):
    wide = deep = [1]
    for _ in range(190):
        deep = [deep]
    run("convert", save_plain(path, {}, deep=deep), path.parent / "deep.pt")
    run("diff", path, path.parent / "deep.pt")
    run("inspect", path)
    run_json("inspect", path)
    for _ in range(20):
        deep = [deep]
    torch.save({"deep": deep}, path.parent / "deep.pt")
    assert "200" in refused("diff", path, path.parent / "deep.pt", code=4)
    for _ in range(60):
        wide = [wide, wide]
    torch.save({"wide": wide}, path.parent / "wide.pt")
    for target in ("torch", "torch_dist"):
        line = refused(
            "convert", path.parent / "wide.pt", path.parent / "out", "--to", target, code=4
        )
        assert "containers" in line


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "convert", "reshard"])
def test_what_is_no_checkpoint(tmp_path, command):
    (tmp_path / "text.pt").write_text("hello")
    (tmp_path / "empty").mkdir()
    unfinished = save_sample(tmp_path / "unfinished")
    for name in (".metadata", "metadata.json", "common.pt"):
        (unfinished / name).unlink()
    for name in ("many/a", "many/b"):
        save_plain(tmp_path / name, {})
    rest = {
        "diff": [MEGATRON],
        "convert": [tmp_path / "out"],
        "reshard": ["--shards=2", "--dry-run"],
    }
    messages = {
        "nothing": "no checkpoint",
        "empty": "empty",
        "unfinished": "never finished",
        "many": "a, b",
    }
    for name, message in messages.items():
        assert message in refused(command, tmp_path / name, *rest.get(command, ()), code=3)
    assert run(command, tmp_path / "text.pt", *rest.get(command, ()), code=None).exit_code
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "folder"), [("20\n", "iter_0000020"), ("\ufeffRelease\r\n", "release")]
)
def test_megatrons_tracker_file(tmp_path, text, folder):
    save_sample(tmp_path / folder, 1)
    save_sample(tmp_path / "iter_0000030", 2)
    tracker = tmp_path / "latest_checkpointed_iteration.txt"
    tracker.write_text(text, "utf-8")
    result = run("inspect", tmp_path, "--json")
    assert json.loads(result.stdout)["common"]["step"] == 1
    assert f"Using {tmp_path / folder}" in result.stderr
    for content, message in {"40": "iter_0000040, which is missing", "": "neither"}.items():
        tracker.write_text(content)
        assert message in refused("verify", tmp_path, code=3)


@pytest.fixture
def run_folder(tmp_path):
    with dist_ckpt.CheckpointManager(tmp_path / "run") as manager:
        for step, loss in {10: 3.0, 20: 1.0, 30: 2.0, 40: 4.0, 50: 5.0}.items():
            manager.save(step, {"at": step}, metrics={"loss": loss})
    (tmp_path / "run" / "notes.txt").write_text("mine")
    return tmp_path / "run"


def test_ls_and_the_newest_step(run_folder):
    for name in (".metadata", "metadata.json"):
        (run_folder / "step-50" / name).unlink()
    listing = run_json("ls", run_folder)
    assert listing["latest"] == 40
    assert [entry["status"] for entry in listing["steps"]] == ["committed"] * 4 + ["unfinished"]
    assert words(run("ls", run_folder).stdout)[2][::4] == ["20", "loss=1"]
    assert "step-40, the newest" in run("verify", run_folder).stderr
    assert run_json("inspect", run_folder)["common"]["at"] == 40
    assert "use inspect" in refused("ls", run_folder / "step-10", code=3)


def test_a_trainers_folder_stands_for_its_newest_step_or_for_its_own_model(tmp_path):
    for step in (9, 10):
        dist_ckpt.save({"w": torch.ones(2), "at": step}, tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-11").mkdir()
    assert run_json("inspect", tmp_path)["common"]["at"] == 10
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    assert run_json("inspect", tmp_path)["format"] == "safetensors"


def test_prune(run_folder):
    def steps():
        return [entry["step"] for entry in run_json("ls", run_folder)["steps"]]

    best = ["--keep-best", 2, "--best-metric", "loss"]
    assert "Say what to keep" in refused("prune", run_folder)
    assert "go together" in refused("prune", run_folder, "--keep-best", 1)
    assert "they have loss" in refused("prune", run_folder, "--keep-best=1", "--best-metric=los")
    assert "keeping 40, 50" in run("prune", run_folder, *best, "--highest", "--dry-run").stdout
    assert steps() == [10, 20, 30, 40, 50]
    done = run_json("prune", run_folder, *best, "--keep-every", 40)
    assert [entry["step"] for entry in done["deleted"]] == [10]
    run("prune", run_folder, "--keep-last", 2)
    assert steps() == [40, 50]
    assert (run_folder / "notes.txt").exists()
