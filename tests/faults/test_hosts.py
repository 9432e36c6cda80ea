"""Ranks on several hosts, and hosts that fall silent without closing their connections."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from dist_ckpt import CheckpointTimeoutError
from tests.support.helpers import save_step
from tests.support.host_programs import TIMEOUT, until
from tests.support.hosts import INTERFACE, two_hosts
from tests.support.ranks import Ranks
from tests.support.s3 import KEY, SECRET, S3Server

_SLACK = 20  # For a loaded machine. A call that is stuck in the store takes many minutes.


def start_minio(host, folder):
    address = f"{host.address}:9000"
    command = ["minio", "server", "--quiet", "--address", address]
    host.start(
        [*command, "--certs-dir", folder / "certs", folder / "data"],
        folder / "minio.log",
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
    )
    return S3Server.options_at(0) | {"endpoint_url": f"http://{address}"}


def torchrun(hosts, ranks_each, program, folder, options):
    return [
        host.start(
            [
                *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"),
                *(f"--node-rank={number}", f"--nproc-per-node={ranks_each}"),
                *(f"--master-addr={hosts[0].address}", f"--local-addr={host.address}"),
                *("-m", "tests.support.host_programs", program, folder, json.dumps(options)),
            ],
            folder / f"{program}-{number}.log",
            GLOO_SOCKET_IFNAME=INTERFACE,
            OMP_NUM_THREADS="1",
            PYTHONPATH=str(Path(__file__).parents[2]),
        )
        for number, host in enumerate(hosts)
    ]


def logs(folder):
    return "\n".join(f"{log.name}:\n{log.read_text()}" for log in sorted(folder.glob("*.log")))


@pytest.mark.timeout(400)
@pytest.mark.skipif(not shutil.which("minio"), reason="needs MinIO")
def test_a_cut_link_fails_both_nodes_in_time_and_one_node_resumes(tmp_path):
    with two_hosts() as hosts:
        options = start_minio(hosts[0], tmp_path)
        nodes = torchrun(hosts, 1, "train", tmp_path, options)

        def is_in_mid_save():
            assert all(node.poll() is None for node in nodes), logs(tmp_path)
            return len(list(tmp_path.glob("ready-*"))) == 4

        until(is_in_mid_save)
        hosts[1].set_link("down")
        cut_at = time.time()
        (tmp_path / "cut").touch()
        for rank, node in enumerate(nodes):
            node.wait(2 * TIMEOUT + 3 * _SLACK)
            log = (tmp_path / f"train-{rank}.log").read_text()
            assert re.search(r"exitcode\s*: 3\b", log), logs(tmp_path)  # It ended by itself.
            failures = json.loads((tmp_path / f"failures-{rank}").read_text())
            for failure in failures:
                assert failure["type"] == "CheckpointTimeoutError", failure
                assert ["no answer from rank 1", "store did not answer"][rank] in failure["message"]
                assert failure["at"] - cut_at < 2 * TIMEOUT + _SLACK

        hosts[1].set_link("up")
        [node] = torchrun(hosts[1:], 3, "resume", tmp_path, options)
        assert node.wait(150) == 0, logs(tmp_path)
    for rank in range(3):
        found, listings = json.loads((tmp_path / f"resumed-{rank}").read_text())
        assert found == [True] * 4
        assert [sum(name.startswith("save-") for name in names) for names in listings] == [1, 1]


@pytest.mark.timeout(400)
def test_a_local_tier_crosses_the_network_to_a_host_that_is_new(tmp_path):
    with two_hosts() as hosts:
        for folders in (["a", "b"], ["new", "a"]):
            for node in torchrun(hosts, 1, "local_tier", tmp_path, folders):
                assert node.wait(180) == 0, logs(tmp_path)
    for rank in range(2):
        assert json.loads((tmp_path / f"resumed-{rank}").read_text()) == [1, True]


def save_while_the_store_is_frozen(rank, path, first_pid):
    if rank == 0:
        return None
    os.kill(first_pid, signal.SIGSTOP)
    try:
        status = Path(f"/proc/{first_pid}/task")
        until(lambda: all("T (stopped)" in file.read_text() for file in status.glob("*/status")))
        with pytest.raises(CheckpointTimeoutError) as caught:
            save_step(rank, 2, path, 1, timeout=1)
    finally:
        os.kill(first_pid, signal.SIGCONT)
    return str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_frozen_store_is_a_timeout_even_in_the_first_call(path):
    with Ranks(2) as world:
        world.run(str)  # The group has formed.
        messages = world.run(save_while_the_store_is_frozen, path, world.processes[0].pid)
    assert "store did not answer" in messages[1]
    assert not path.exists()
