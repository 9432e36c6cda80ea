"""Real rank processes on gloo, kept alive from test to test."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported torch once, which makes a new set cheap.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch.distributed", "dist_ckpt.dist_checkpointing"])

DIED = "died"


class RankError(Exception):
    pass


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _serve(rank, size, backend, init_method, connection):
    from dist_ckpt import CheckpointWarning

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", CheckpointWarning)
    dist.init_process_group(
        backend, init_method=init_method, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    while True:
        try:
            task = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(task)
            reply = pickle.dumps((True, function(rank, *args, **kwargs)))
        except BaseException as error:
            reply = pickle.dumps((False, (error, traceback.format_exc())))
        connection.send_bytes(reply)


class Ranks:
    """`run(function, *args)` calls `function(rank, *args)` on every rank."""

    def __init__(self, size, init_method=None, backend="gloo"):
        self.size = size
        init_method = init_method or f"tcp://127.0.0.1:{free_port()}"
        self._connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, size, backend, init_method, theirs)
            process = _CONTEXT.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._connections.append(ours)
            self.processes.append(process)
        self.usable = True

    def start(self, function, *args, **kwargs):
        self.usable = False
        for connection in self._connections:
            connection.send_bytes(pickle.dumps((function, args, kwargs)))

    def has_replied(self, rank, patience=0):
        """Or has died."""
        return self._connections[rank].poll(patience)

    def collect(self, deadline=90):
        """For each rank (True, result), (False, (exception, traceback)) or (False, DIED)."""
        end = time.monotonic() + deadline
        replies = []
        for rank, connection in enumerate(self._connections):
            if not connection.poll(max(0, end - time.monotonic())):
                raise RankError(f"rank {rank} hangs; the ranks before it gave {replies}")
            try:
                replies.append(pickle.loads(connection.recv_bytes()))
            except (EOFError, ConnectionError):
                replies.append((False, DIED))
        self.usable = all(ok or value != DIED for ok, value in replies)
        return replies

    def run(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        replies = self.collect()
        for rank, (ok, value) in enumerate(replies):
            if not ok:
                self.usable = False
                raise RankError(f"rank {rank}: {value if value == DIED else value[1]}")
        return [value for _, value in replies]

    def fail(self, kind, function, *args, **kwargs):
        """The message of the one error that every rank must raise."""
        self.start(function, *args, **kwargs)
        replies = self.collect()
        for rank, (ok, value) in enumerate(replies):
            assert not ok, f"rank {rank} did not raise"
            assert value != DIED, f"rank {rank} died"
            assert isinstance(value[0], kind), value[1]
        errors = {(type(error), str(error)) for _, (error, _) in replies}
        assert len(errors) == 1, errors
        return errors.pop()[1]

    def let_end(self):
        """Each rank returns from its main function."""
        self.usable = False
        for connection in self._connections:
            connection.close()

    def close(self):
        self.usable = False
        for process in self.processes:
            process.kill()
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.join()
            connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
