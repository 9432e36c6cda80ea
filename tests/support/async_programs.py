"""Training scripts, for tests of how a program ends.

Given a scenario, it runs that. Given none, it imports torch once and forks for each scenario that
it reads. Either way the scenario runs as the main script, and the interpreter then shuts down.
"""

import atexit
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import AsyncCallsQueue, AsyncRequest, FileSystemAsyncWriter, ShardedTensor
from dist_ckpt.background import job
from dist_ckpt.distributed import completion
from dist_ckpt.testing.samples import model_state
from tests.support.async_support import (
    DEADLINE,
    Gate,
    Scripted,
    append,
    buffers,
    fail,
    until,
    workers,
)

PATH = "checkpoint"
GATE = Gate(".")


def report(**facts):
    append("reports", json.dumps(facts))


def state_of(step):
    ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return model_state(*ranks, step)


def start_save(persistent, actions=None):
    request = dist_ckpt.save(state_of(1), PATH, Scripted(actions or {}), async_sharded_save=True)
    request.add_finalize_fn(lambda: report(finalized=True))
    queue = AsyncCallsQueue(persistent)
    queue.schedule_async_request(request)
    return queue


def end(ending):
    """The test takes note of the worker, then lets the program end."""
    Gate(".", f"end{dist.get_rank() if dist.is_initialized() else 0}").wait()
    if ending == "exception":
        raise ZeroDivisionError("the original")
    if ending != "return":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        for worker in workers():  # As a scheduler does, which signals all of a job's processes.
            worker.send_signal(signal.SIGINT if ending == "SIGINT" else signal.SIGTERM)
        os.kill(os.getpid(), getattr(signal, ending))
        time.sleep(DEADLINE)


def pending(persistent, ending):
    start_save(persistent, {0: GATE.wait})
    GATE.await_arrival()
    end(ending)


def idle(persistent, ending):
    dist_ckpt.async_save(state_of(1), PATH, persistent=persistent).result()
    report(handler=signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
    end(ending)


def failing(persistent):
    start_save(persistent, {0: fail})
    raise ZeroDivisionError("the original")


def unscheduled():
    global request
    request = dist_ckpt.save(state_of(1), PATH, async_sharded_save=True)


def own_handler(when):
    def install():
        replaced = signal.getsignal(signal.SIGTERM)

        def handler(*arguments):
            report(handled=True)
            if callable(replaced):  # As Lightning does.
                replaced(*arguments)

        signal.signal(signal.SIGTERM, handler)

    if when == "before":
        install()
    start_save(False)
    if when == "after":
        install()
    signal.raise_signal(signal.SIGTERM)
    report(went_on=True)


def elsewhere(where):
    """Saves from somewhere other than the main thread of the main process."""

    def outlive_the_main_thread():
        threading.main_thread().join()
        start_save(True)

    if where == "thread":
        threading.Thread(target=outlive_the_main_thread).start()
    elif where == "atexit":
        atexit.register(lambda: start_save(True).close())
    else:
        child = multiprocessing.get_context("fork").Process(target=start_save, args=(True,))
        child.start()
        child.join()


def forking(persistent):
    request = dist_ckpt.save(state_of(2), "other", async_sharded_save=True)
    with start_save(persistent, {0: GATE.wait}) as queue:
        GATE.await_arrival()
        if not (child := os.fork()):
            try:
                request.async_fn()  # As Megatron's own queue would.
            except dist_ckpt.CheckpointingException as error:
                report(refused="forked process" in str(error))
            sys.exit()
        report(child_status=os.waitpid(child, 0)[1])
        GATE.open()
        queue.schedule_async_request(request)


def killed_beside_a_loader():
    start_save(True, {0: GATE.wait})
    GATE.await_arrival()
    if not os.fork():
        Gate(".", "loader").wait()
        os._exit(0)
    end("SIGKILL")


def defined_in_the_script():
    class Mine(Scripted):
        def write(self, job):
            append("log", "strategy")
            return super().write(job)

    with AsyncCallsQueue(persistent=True) as queue:
        queue.schedule_async_request(AsyncRequest(report, (), [], {"ran": True}))
        queue.schedule_async_request(
            dist_ckpt.save(state_of(1), PATH, Mine({}), async_sharded_save=True)
        )


def thirty_saves(persistent):
    def usage():
        until(lambda: threading.active_count() == 1)
        everyone = [psutil.Process(), *workers()]
        return {
            "descriptors": sum(process.num_fds() for process in everyone),
            "buffers": list(buffers().values()),
            "processes": [process.pid for process in everyone],
            "mb": sum(process.memory_info().rss for process in everyone) / 1e6,
        }

    state = {"w": ShardedTensor.from_rank_offsets("w", torch.ones(2 << 20))}
    report(**usage())
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        for step in range(30):
            writer.save(state | {"step": step}, PATH).result()
            report(**usage())
    report(**usage())


def scarce():
    """96 MB in 5,000 tensors. The caller has left /dev/shm 64 MB."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    data = torch.arange(5000 * 4800, dtype=torch.int32).view(5000, 4800)
    state = {n: ShardedTensor.from_rank_offsets(str(n), row) for n, row in enumerate(data)}
    for persistent in (False, True):
        with FileSystemAsyncWriter(persistent=persistent) as writer:
            writer.save(state, f"{PATH}-{persistent}")
        loaded = dist_ckpt.load_plain_tensors(f"{PATH}-{persistent}")
        report(equal=torch.equal(torch.stack([loaded[str(n)] for n in state]), data))
    del os.memfd_create
    tempfile.tempdir = "/dev/shm"
    try:
        dist_ckpt.async_save(state, PATH)
    except dist_ckpt.CheckpointingException as error:
        report(refused="Cannot allocate" in str(error))


def all_ranks_end(persistent, ending):
    start_save(persistent)
    if ending == "return":
        dist.destroy_process_group()
    else:
        end(ending)


def one_rank_raises(persistent, culprit):
    job.EXIT_GRACE_SECONDS = 0.5
    start_save(persistent)
    if dist.get_rank() == culprit:
        raise ZeroDivisionError("the original")
    dist.barrier()


def slow_first_rank():
    job.EXIT_GRACE_SECONDS = completion.SILENCE_SECONDS = 2
    start_save(False, {0: lambda: time.sleep(2.5)})


def frozen_rank():
    """To the other rank, this is like a host that has vanished."""
    completion.SILENCE_SECONDS = 0.5
    start_save(False, {1: GATE.wait})
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    raise ZeroDivisionError("the original")


def group_is_destroyed():
    dist_ckpt.async_save(state_of(1), PATH).result()
    before = len(workers())
    dist.destroy_process_group()
    gc.collect()
    until(lambda: not workers() and not buffers())
    report(workers=[before, len(workers())], buffers=len(buffers()))


def train(persistent, kill_at=None):
    """Two ranks each own half of a layer, and resume from the checkpoint if there is one."""
    rank, steps = dist.get_rank(), 12
    weight = torch.randn(16, 8, generator=torch.Generator().manual_seed(rank))
    momentum, noise = torch.zeros_like(weight), torch.Generator().manual_seed(7 + rank)

    def state(step):
        tensors = {"weight": weight, "momentum": momentum}
        shards = {
            key: ShardedTensor.from_rank_offsets(key, data, (1, rank, 2))
            for key, data in tensors.items()
        }
        rng = dist_ckpt.ShardedObject("rng", noise.get_state(), (2,), (rank,))
        return shards | {"rng": rng, "step": step}

    done, losses = 0, {}
    if dist_ckpt.check_is_distributed_checkpoint(PATH):
        loaded = dist_ckpt.load(state(0), PATH)
        noise.set_state(loaded["rng"])
        done = loaded["step"]
    with FileSystemAsyncWriter(persistent=persistent, max_in_flight=1) as writer:
        for step in range(done + 1, steps + 1):
            inputs = torch.randn(32, 8, generator=noise)
            outputs = inputs @ weight.T
            dist.all_reduce(outputs)
            momentum.mul_(0.5).add_(outputs.T @ inputs / len(inputs))
            weight.sub_(momentum, alpha=0.1)
            losses[step] = outputs.square().mean().item()
            if step % 3 == 0:
                stuck = {1: GATE.wait} if kill_at and step + 3 > kill_at else {}
                writer.save(state(step), PATH, strategy=Scripted(stuck))
            writer.poll()
            if step == kill_at:
                GATE.await_arrival()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        report(losses=losses, weight=weight.tolist())


def run(scenario, arguments, rank=0, size=1, port=None):
    torch.set_num_threads(1)
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    globals()[scenario](*arguments)


def fork_for_each_order():
    """Returns only in a child, with its order. The parent records each child's exit status."""
    gc.freeze()  # Or each child would spend half a second on collecting torch as it ends.
    while line := sys.stdin.readline():
        order = json.loads(line)
        folder, rank = Path(order.pop("folder")), order["rank"]
        if not os.fork():
            if not (child := os.fork()):
                os.chdir(folder)
                for descriptor in (1, 2):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                    os.dup2(os.open(f"output{rank}", flags), descriptor)
                return order
            append(folder / f"pid{rank}", child)
            append(folder / f"status{rank}", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
    os._exit(0)


append(os.environ["STARTS"], "started")  # Unguarded: a worker that ran this script would add one.
if __name__ == "__main__":
    run(sys.argv[1], []) if sys.argv[1:] else run(**fork_for_each_order())
