"""What was released keeps working: names, signatures, members, flags, exit codes and JSON fields.

If a test here fails, change the code. `released_surface.json` changes only with a release.
"""

import inspect
import json
from pathlib import Path

import pytest

import dist_ckpt
from tests.packaging import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def broken_names():
    return surface.breaks(RELEASED["names"], surface.describe_names(RELEASED["names"]))


def test_released_names_signatures_and_members_remain():
    assert broken_names() == []


def test_both_modules_export_the_same_objects():
    for name in dist_ckpt.dist_checkpointing.__all__:
        assert getattr(dist_ckpt, name) is getattr(dist_ckpt.dist_checkpointing, name)


def test_released_subcommands_and_flags_remain():
    assert surface.breaks(RELEASED["flags"], surface.describe_flags()) == []


def test_released_exit_codes_and_json_fields_remain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert surface.breaks(RELEASED["runs"], surface.describe_runs()) == []


def test_a_lost_name_member_or_default_is_noticed(monkeypatch):
    api, before = dist_ckpt.dist_checkpointing, broken_names()
    monkeypatch.setattr(api, "__all__", [name for name in api.__all__ if name != "open_store"])
    monkeypatch.setattr(dist_ckpt.Store, "read_bytes", None)
    monkeypatch.setitem(inspect.unwrap(dist_ckpt.load).__kwdefaults__, "verify", False)
    named = {line.split()[0].rstrip(":") for line in broken_names() if line not in before}
    assert named == {"dist_ckpt", "open_store", "Store.read_bytes", "load"}


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, required: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(function, is_compatible):
    released = {"f": {"parameters": ["a", "b=1", ":c=2"]}}
    current = {"f": {"parameters": surface.parameters(function)}}
    assert (surface.breaks(released, current) == []) == is_compatible


@pytest.mark.parametrize(
    ("part", "name", "change"),
    [
        ("names", "Store", {"abstract": ["one_more"]}),
        ("names", "CheckpointStorageError", {"has": ["CheckpointingException"]}),
        ("flags", "dist-ckpt verify --memory", {"is": ["one", "1GB"]}),
        ("runs", "$ inspect nothing", {"is": 2}),
        ("runs", "$ ls run --json", {"has": [".latest:int"]}),
    ],
)
def test_other_changes_are_noticed(part, name, change):
    [line] = surface.breaks(RELEASED[part], RELEASED[part] | {name: RELEASED[part][name] | change})
    assert line.startswith(name)
