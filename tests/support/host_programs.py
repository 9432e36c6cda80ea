"""What torchrun runs for test_hosts.py: this module, with PROGRAM FOLDER OPTIONS."""

import json
import sys
import time
from pathlib import Path

import torch.distributed as dist
from botocore.exceptions import BotoCoreError, ClientError

import dist_ckpt
from dist_ckpt.storage.s3.client import client_for
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import blank, matches, model_state

TIMEOUT = 6
SYNC, ASYNC = "s3://checkpoints/sync", "s3://checkpoints/async"


def until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s in vain")
        time.sleep(0.02)


def make_bucket(options):
    try:
        return client_for(options).create_bucket(Bucket="checkpoints")
    except (BotoCoreError, ClientError):
        return None  # The server is still starting.


class Interrupted(TorchDistSaveShardedStrategy):
    """Rank 0 uploads its share; rank 1 has the link cut when it is about to."""

    def __init__(self, ready):
        super().__init__()
        self.ready = ready

    def write(self, job):
        if dist.get_rank() == 0:
            receipt = super().write(job)
            self.ready.touch()
            return receipt
        self.ready.touch()
        until(self.ready.with_name("cut").exists)
        return super().write(job)


def failure_of(call):
    try:
        call()
    except dist_ckpt.CheckpointingException as error:
        return {"type": type(error).__name__, "message": str(error), "at": time.time()}
    return None


def train(rank, size, folder, options):
    if rank == 0:
        until(lambda: make_bucket(options))
    dist.barrier()
    shared = {"storage_options": options}
    dist_ckpt.save(model_state(rank, size, 1), SYNC, **shared)
    dist_ckpt.async_save(model_state(rank, size, 1), ASYNC, **shared).result()

    state, shared = model_state(rank, size, 2), shared | {"timeout": TIMEOUT}
    strategy = Interrupted(folder / f"ready-async-{rank}")
    pending = dist_ckpt.async_save(state, ASYNC, strategy, persistent=False, **shared)
    strategy = Interrupted(folder / f"ready-sync-{rank}")
    failures = [
        failure_of(lambda: dist_ckpt.save(state, SYNC, strategy, **shared)),
        failure_of(lambda: until(pending.done)),
    ]
    (folder / f"failures-{rank}").write_text(json.dumps(failures))
    # These hosts share their process ids, so the first to exit would be seen to have died.
    until(lambda: len(list(folder.glob("failures-*"))) == size)
    sys.exit(3)


def resume(rank, size, folder, options):
    found = []
    for location in (SYNC, ASYNC):
        for step in (1, 3):
            state = model_state(rank, size, step)
            if step == 3:
                dist_ckpt.save(state, location, storage_options=options)
            found.append(
                matches(dist_ckpt.load(blank(state), location, storage_options=options), state)
            )
    names = [dist_ckpt.open_store(location, options).list() for location in (SYNC, ASYNC)]
    (folder / f"resumed-{rank}").write_text(json.dumps([found, names]))
    dist.destroy_process_group()


def local_tier(rank, size, folder, options):
    """Resumes, and saves one more step. `options` name each rank's folder."""
    own = folder / options[rank]
    with dist_ckpt.CheckpointManager(None, run_id="job", local_dir=own, timeout=60) as manager:
        state = blank(model_state(rank, size))
        step = manager.restore(state) or 0
        is_right = step and matches(state["rows"].data, model_state(rank, size, step)["rows"])
        manager.save(step + 1, model_state(rank, size, step + 1))
    (folder / f"resumed-{rank}").write_text(json.dumps([step, is_right]))
    dist.destroy_process_group()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    program = {"train": train, "resume": resume, "local_tier": local_tier}[sys.argv[1]]
    program(dist.get_rank(), dist.get_world_size(), Path(sys.argv[2]), json.loads(sys.argv[3]))
