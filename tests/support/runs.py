"""Small runs, and what can be wrong with their steps."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

import dist_ckpt
from dist_ckpt import CheckpointManager, RunFolder
from tests.support.helpers import data_files, flip


def state_at(step, rank=0, size=1):
    data = torch.full((64,), float(step))
    return {"w": dist_ckpt.ShardedTensor.from_rank_offsets("w", data, (0, rank, size)), "n": step}


def train(root, steps, losses=None, **options):
    with CheckpointManager(root, **{"asynchronous": False} | options) as manager:
        for step in steps:
            manager.save(step, state_at(step), metrics=losses and {"loss": losses[step]})


def resumed(root, **options):
    state = state_at(-1)
    step = CheckpointManager(root, **options).restore(state)
    assert state["w"].data.eq(step).all() and state["n"] == step
    return step


def steps_in(root, **options):
    return [saved.step for saved in RunFolder(root, **options).scan()]


def snapshot(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def _one(step, pattern):
    return next(step.glob(pattern))


INCOMPLETE = {
    "data lost": lambda step: data_files(step)[0].unlink(),
    "data cut": lambda step: os.truncate(data_files(step)[0], 100),
    "index lost": lambda step: _one(step, "save-*/index").unlink(),
    "index cut": lambda step: os.truncate(_one(step, "save-*/index"), 10),
    "common lost": lambda step: _one(step, "save-*/common.pt").unlink(),
    "top common cut": lambda step: os.truncate(step / "common.pt", 10),
    "folder lost": lambda step: shutil.rmtree(_one(step, "save-*")),
}


def _replace(step, make):
    shutil.rmtree(step)
    make(step)


ODD = {
    "a file": lambda step: _replace(step, lambda path: path.write_text("notes")),
    "a pipe": lambda step: _replace(step, os.mkfifo),
    "a link to nothing": lambda step: _replace(step, lambda path: path.symlink_to("nowhere")),
    "a link to itself": lambda step: _replace(step, lambda path: path.symlink_to(path.name)),
    "a damaged record": lambda step: flip(step / ".metadata", -20),
    "closed": lambda step: step.chmod(0),
    "closed record": lambda step: (step / ".metadata").chmod(0),
    "protected": lambda step: step.chmod(0o555),
    "protected data": lambda step: _one(step, "save-*").chmod(0o555),
}


@contextmanager
def folder_of_ordinary_user():
    """Permissions do not bind root, so root acts as another user meanwhile."""
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        # That user may be unable to read the modules that are imported on first use.
        train(f"{folder}/imports", (1, 2), keep_last=1)
        resumed(f"{folder}/imports")
        os.chmod(folder, 0o777)
        os.seteuid(user or 65534)
        try:
            yield Path(folder, "run")
        finally:
            os.seteuid(user)
