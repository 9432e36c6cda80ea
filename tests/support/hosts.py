"""Two hosts on this machine: network namespaces that are joined by a cable, and by nothing else."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

INTERFACE = "cable"
_IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")


def _ip(*arguments):
    subprocess.run([_IP, *arguments], check=True, capture_output=True, text=True, timeout=30)


class Host:
    def __init__(self, number):
        self.name = f"dist-ckpt-{uuid.uuid4().hex[:8]}"
        self.address = f"192.0.2.{number + 1}"  # Reserved for examples.
        self._processes = []

    def start(self, command, log, **environment):
        with open(log, "wb") as file:
            process = subprocess.Popen(
                [_IP, "netns", "exec", self.name, *map(str, command)],
                env=os.environ | environment,
                stdout=file,
                stderr=file,
            )
        self._processes.append(process)
        return process

    def set_link(self, state):
        """While it is "down", packets vanish: neither side's connections are closed."""
        _ip("-n", self.name, "link", "set", INTERFACE, state)

    def stop(self):
        for process in self._processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.wait()


@contextmanager
def two_hosts():
    if _IP is None:
        pytest.skip("needs the program ip, from iproute2")
    first, second = hosts = Host(0), Host(1)
    with ExitStack() as cleanup:
        try:
            for host in hosts:
                _ip("netns", "add", host.name)
                cleanup.callback(_ip, "netns", "delete", host.name)
                cleanup.callback(host.stop)
            peer = ("peer", "name", INTERFACE, "netns", second.name)
            _ip("-n", first.name, "link", "add", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.strip()}")
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.set_link("up")
        yield hosts
