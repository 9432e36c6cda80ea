"""The rules that the project keeps: its layers, its documented API, its wheel and its plug-ins."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path

import pytest

import dist_ckpt
from dist_ckpt import CheckpointingException, StrategyAction
from dist_ckpt.plugins import registry
from dist_ckpt.strategies.torch_dist import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)
from tests.support.helpers import save_step, stored_step

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "dist_ckpt": "dist_ckpt",
    "strategies": "dist_ckpt/strategies",
    "tools": "dist_ckpt/tools",
}
LAYERS = [
    *("geometry", "errors", "clock", "runtime", "concurrency", "reporting"),
    *("compat", "subclasses", "memory"),
    *("planning", "distributed", "storage", "device", "commit", "serialization", "state"),
    *("plugins", "adapters", "loading", "background", "saving", "api", "local_tier", "training"),
    *("dist_checkpointing", "__init__", "testing", "lightning", "megatron", "strategies", "dcp"),
    *("huggingface", "tools"),
]


def modules():
    """Each source file, with its path in an installation."""
    for folder, installed in FOLDERS.items():
        for file in (ROOT / folder).rglob("*.py"):
            yield file, Path(installed) / file.relative_to(ROOT / folder)


def our_imports(file, installed):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = list(installed.parts[: -node.level]) if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            names = [[*module, alias.name] for alias in node.names]
        else:
            continue
        yield from (name[1:] for name in names if name[0] == "dist_ckpt" and name[1:])


def test_imports_run_one_way_and_the_command_line_uses_only_the_operations():
    for file, installed in modules():
        layer = installed.parts[1].removesuffix(".py")
        for target, *rest in our_imports(file, installed):
            rank = LAYERS.index(target if target in LAYERS else "__init__")
            assert rank <= LAYERS.index(layer), (file, target)
            if installed.parts[1:3] == ("tools", "cli"):
                assert target == "tools" and rest[0] in ("cli", "ops"), (file, target)
            if installed.parts[1:3] == ("tools", "ops"):
                assert [target, *rest[:1]] != ["tools", "cli"], file


def test_private_torch_functions_are_named_only_in_compat():
    for file, installed in modules():
        nodes = ast.walk(ast.parse(file.read_text()))
        names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        private = [name for name in names if re.match(r"(torch|dist|nn)(\.\w+)*\._[^_]", name)]
        assert bool(private) == (installed.name == "compat.py"), (file, private)


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text()))
    assert set(dist_ckpt.dist_checkpointing.__all__) <= listed


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page, anchor)


def run(*command, timeout=100, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", *arguments, *options)


USE = """
import sys, torch, dist_ckpt
from dist_ckpt.strategies import torch_dist
from dist_ckpt import tools
leaf = dist_ckpt.ShardedTensor.from_rank_offsets("w", torch.arange(3))
dist_ckpt.save({"w": leaf}, "saved")
print(dist_ckpt.load_plain_tensors("saved")["w"].tolist())
print(sorted({"fsspec", "s3fs", "zarr", "tensorstore", "lightning", "megatron"} & set(sys.modules)))
print(*(module.__file__ for module in (dist_ckpt, torch_dist, tools)), sep="\\n")
"""


def test_a_wheel_built_from_a_git_url_is_whole_and_runs_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *command, cwd=source)
    pip("wheel", f"git+file://{source}", "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        expected = {str(installed) for _, installed in modules()} | {"dist_ckpt/py.typed"}
        expected.add("dist_ckpt/tools/ops/models/families.toml")
        assert expected <= set(archive.namelist())
        archive.extractall(site)
    output = run(
        sys.executable, "-c", USE, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    values, extras, *files = output.splitlines()
    assert (values, extras) == ("[0, 1, 2]", "[]")
    assert len(files) == 3 and all(file.startswith(str(site)) for file in files)


@pytest.mark.timeout(420)  # A whole suite of its own, with ranks, beside the other tests.
def test_the_example_plug_in_installs_and_conforms(tmp_path):
    example = shutil.copytree(ROOT / "examples/raw_strategy", tmp_path / "example")
    pip("install", example, "--target", tmp_path / "site")
    shutil.copy(example / "test_raw.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = (sys.executable, "-m", "pytest", "-q", "test_raw.py")
    output = run(*command, timeout=300, cwd=tmp_path, env=environment)
    assert re.search(r"\b\d\d passed in", output)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_strategies", {})
    monkeypatch.setattr(registry, "_loaded_entry_points", set())


def test_a_strategy_registered_by_call_is_found_by_name_and_by_detection(own_registry, path):
    for version in (1, 2):
        writer = TorchDistSaveShardedStrategy("mine", version)
        dist_ckpt.register_default_strategy(StrategyAction.SAVE_SHARDED, "mine", version, writer)
    assert dist_ckpt.get_default_strategy(StrategyAction.SAVE_SHARDED, "mine") is writer
    save_step(0, 1, path, 4, strategy=("mine", 1))
    with pytest.raises(CheckpointingException, match="no load strategy 'mine'"):
        stored_step(path)
    reader = TorchDistLoadShardedStrategy()
    dist_ckpt.register_default_strategy(StrategyAction.LOAD_SHARDED, "mine", 1, reader)
    assert stored_step(path) == 4
    with pytest.raises(CheckpointingException, match="needs an instance of SaveShardedStrategy"):
        dist_ckpt.register_default_strategy(StrategyAction.SAVE_SHARDED, "mine", 3, reader)


def test_a_broken_plug_in_harms_only_its_own_users(own_registry, monkeypatch, path):
    broken = EntryPoint("broken", "no_such_module:register", registry.ENTRY_POINT_GROUP)
    known = EntryPoints([*entry_points(group=registry.ENTRY_POINT_GROUP), broken])
    monkeypatch.setattr(registry, "entry_points", known.select)
    with pytest.raises(CheckpointingException, match=r"'broken' failed to load.*no_such_module"):
        save_step(0, 1, path, 0, strategy="broken")
    assert not dist_ckpt.check_is_distributed_checkpoint(path)
    save_step(0, 1, path, 1)
    assert stored_step(path) == 1
