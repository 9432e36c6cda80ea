"""Saves and loads 400 MB on a loopback S3 server, behind a proxy that makes it a distant one.

The contenders are dist_ckpt, bare parallel PUT and GET of the same bytes, and DCP's fsspec classes.
The server is MinIO if it is on PATH, or else moto's, which is too slow to tell anything.
"""

from __future__ import annotations

import argparse
import multiprocessing
import socket
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import dist_ckpt
from dist_ckpt.storage.s3.client import client_for

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.s3 import BUCKET, S3Server, keep_away_from_aws

LATENCY = 0.020
BYTES_PER_SECOND = 50e6
TENSORS, SHAPE = 100, (1000, 1000)
THREADS = 16


def serve_proxy(listener: socket.socket, server_port: int) -> None:
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", server_port))
        answered = threading.Event()
        answered.set()
        for ends in ((client, server, answered, True), (server, client, answered, False)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=relay, args=ends, daemon=True).start()


def relay(source: socket.socket, sink: socket.socket, answered: threading.Event, up: bool) -> None:
    """The first bytes after an answer begin a request, and are held back."""
    buffer, free_at = memoryview(bytearray(256 << 10)), 0.0
    with suppress(OSError):
        while count := source.recv_into(buffer):
            if not up:
                answered.set()
            elif answered.is_set():
                answered.clear()
                time.sleep(LATENCY)
            # A millisecond of credit makes up for sleeping too long.
            free_at = max(free_at, time.monotonic() - 0.001) + count / BYTES_PER_SECOND
            time.sleep(max(0.0, free_at - time.monotonic()))
            sink.sendall(buffer[:count])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    source.close()


class Contenders:
    """Each has a way to save and a way to load. All use one client configuration, but for DCP."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.tensors = {f"layers.{n}.weight": expected(n) for n in range(TENSORS)}
        self.state = {
            key: dist_ckpt.ShardedTensor.from_rank_offsets(key, tensor)
            for key, tensor in self.tensors.items()
        }
        self._bodies = {key: tensor.numpy().tobytes() for key, tensor in self.tensors.items()}
        self._pool = ThreadPoolExecutor(THREADS)

    def put(self, url: str) -> None:
        client = client_for(self.options)
        self._each(
            lambda key: client.put_object(Bucket=BUCKET, Key=at(url, key), Body=self._bodies[key])
        )

    def get(self, url: str) -> None:
        client = client_for(self.options)

        def fetch(key: str) -> None:
            body = client.get_object(Bucket=BUCKET, Key=at(url, key))["Body"].read()
            memoryview(self.tensors[key].numpy()).cast("B")[:] = body

        self._each(fetch)

    def save(self, url: str) -> None:
        dist_ckpt.save(self.state, url, storage_options=self.options)

    def load(self, url: str) -> None:
        dist_ckpt.load(self.state, url, storage_options=self.options)

    def dcp_save(self, url: str, thread_count: int = 1) -> None:
        writer = FsspecWriter(url, thread_count=thread_count, sync_files=False, **self.options)
        dcp.save(self.tensors, storage_writer=writer, no_dist=True)

    def dcp_load(self, url: str) -> None:
        dcp.load(self.tensors, storage_reader=FsspecReader(url, **self.options), no_dist=True)

    def _each(self, work: Callable[[str], object]) -> None:
        list(self._pool.map(work, self.tensors))


def at(url: str, key: str) -> str:
    return f"{url.removeprefix(f's3://{BUCKET}/')}/{key}"


def expected(number: int) -> torch.Tensor:
    return torch.rand(SHAPE, generator=torch.Generator().manual_seed(number))


def measure(server: S3Server, port: int, rounds: int, with_dcp: bool) -> None:
    work = Contenders(server.options_at(port))
    pairs = {"bare parallel": (work.put, work.get), "dist_ckpt": (work.save, work.load)}
    if with_dcp:
        pairs["DCP"] = (work.dcp_save, work.dcp_load)
        pairs["DCP, 8 threads"] = (lambda url: work.dcp_save(url, 8), work.dcp_load)
    megabytes = sum(tensor.nbytes for tensor in work.tensors.values()) / 1e6
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds + 1):
        for name, (save, load) in pairs.items():
            url = server.url()
            for verb, step in (("save", save), ("load", load)):
                if verb == "load":
                    torch._foreach_zero_(list(work.tensors.values()))
                start = time.perf_counter()
                step(url)
                speeds[verb, name].append(megabytes / (time.perf_counter() - start))
            if not all(map(torch.equal, work.tensors.values(), map(expected, range(TENSORS)))):
                raise RuntimeError(f"{name} loaded wrong values")
            for key in server.keys(url):
                server.client.delete_object(Bucket=BUCKET, Key=at(url, key))
    report({cell: values[1:] for cell, values in speeds.items()}, megabytes)


def report(speeds: dict[tuple[str, str], list[float]], megabytes: float) -> None:
    print(f"{megabytes:.0f} MB in {TENSORS} tensors, in MB/s: median (range)")
    medians = {cell: statistics.median(values) for cell, values in speeds.items()}
    for (verb, name), values in sorted(speeds.items(), key=lambda item: item[0][0] == "load"):
        print(f"  {verb} {name:16}{medians[verb, name]:5.0f} ({min(values):.0f}-{max(values):.0f})")
    share = medians["save", "dist_ckpt"] / medians["save", "bare parallel"]
    print(f"dist_ckpt saves at {share:.0%} of bare parallel PUT")
    if theirs := [
        speed for (verb, name), speed in medians.items() if verb == "load" and "DCP" in name
    ]:
        print(f"dist_ckpt loads {medians['load', 'dist_ckpt'] / max(theirs):.1f}x as fast as DCP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="for the server's data; by default the temporary directory")
    parser.add_argument("--rounds", type=int, default=3, help="rounds after one of warm-up")
    parser.add_argument("--no-dcp", action="store_true", help="leave out DCP, which takes minutes")
    arguments = parser.parse_args()
    keep_away_from_aws()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch.distributed")
    with (
        tempfile.TemporaryDirectory(dir=arguments.dir) as directory,
        S3Server(directory) as server,
        socket.create_server(("127.0.0.1", 0), backlog=128) as listener,
    ):
        print(f"Server: {'MinIO' if server.is_minio else 'moto'}")
        proxy = multiprocessing.get_context("fork").Process(
            target=serve_proxy, args=(listener, server.port), daemon=True
        )
        proxy.start()
        try:
            measure(server, listener.getsockname()[1], arguments.rounds, not arguments.no_dcp)
        finally:
            proxy.kill()


if __name__ == "__main__":
    main()
