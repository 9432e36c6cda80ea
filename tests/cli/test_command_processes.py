"""The command as a process of its own, on several ranks, and within its memory limit."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest
import torch

import dist_ckpt
from dist_ckpt import tools
from tests.support.command import COMMAND, assert_holds, sample_tensors, save_sample, snapshot
from tests.support.helpers import added_memory_mb, data_files, flip
from tests.support.ranks import free_port


def test_help_does_not_import_torch():
    for arguments in (["--help"], ["convert", "--help"], ["--version"]):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "dist-ckpt" in result.stdout
        assert "typer" in imported
        assert not imported & {"torch", "numpy"}


def test_every_exported_name_exists():
    assert all(callable(getattr(tools, name)) for name in tools.__all__)


STALLING = """
import os, sys, time
real = os.writev
def writev(descriptor, buffers):
    if sum(map(len, buffers)) > 100_000:
        open(os.environ["STALLED"], "w").close()
        time.sleep(100)
    return real(descriptor, buffers)
os.writev = writev
from dist_ckpt.tools.cli import main
main()
"""


def test_a_terminal_shows_progress_and_a_signal_cleans_up(path, tmp_path):
    out, flag = tmp_path / "there" / "out", tmp_path / "stalled"
    tools.convert(save_sample(path), out, "safetensors")
    before = snapshot(out)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [
        sys.executable,
        "-c",
        STALLING,
        "convert",
        path,
        out,
        "--to=safetensors",
        "--overwrite",
    ]
    environment = os.environ | {"STALLED": str(flag), "TERM": "xterm"}
    shown = b""
    with (
        subprocess.Popen(command, stderr=theirs, env=environment) as process,
        open(ours, "rb", 0) as terminal,
    ):
        try:
            while process.poll() is None:
                shown += terminal.read(1 << 16) or b""
                if flag.exists() and b"Converting" in shown:
                    flag.unlink()
                    process.terminate()
                time.sleep(0.02)
        finally:
            process.kill()
        shown += terminal.read(1 << 16) or b""
    os.close(theirs)
    assert process.returncode == 128 + signal.SIGTERM
    assert b"error: interrupted" in shown
    assert b"Traceback" not in shown
    assert snapshot(out) == before


def convert_on(rank, source, out, target):
    steps = []
    options = {"shard_size": "100kB", "memory": "1MB", "progress": lambda *step: steps.append(step)}
    if target == "reshard":
        del options["shard_size"]
        return tools.reshard(source, out, shards=5, **options), steps[-1]
    return tools.convert(source, out, target, **options), steps[-1] if steps else (0, 0)


def verify_on(rank, source):
    steps = []
    return tools.verify(source, progress=lambda *step: steps.append(step)), steps[-1]


@pytest.mark.parametrize("target", ["torch_dist", "zarr", "safetensors", "torch", "reshard"])
def test_ranks_share_the_work_and_every_error(ranks, path, tmp_path, target):
    results = ranks(2).run(convert_on, save_sample(path), tmp_path / "out", target)
    assert results[0][0] == results[1][0]
    shares = [done for _, (done, _) in results]
    assert sum(shares) == sum(tensor.nbytes for tensor in sample_tensors().values())
    assert all(shares) or target == "torch"
    assert_holds(tmp_path / "out", sample_tensors())
    assert tools.diff(path, tmp_path / "out").equal or target == "safetensors"

    ranks(2).fail(dist_ckpt.CheckpointExistsError, convert_on, path, tmp_path / "out", target)
    ranks(2).fail(dist_ckpt.CheckpointNotFoundError, convert_on, path / "x", tmp_path / "y", target)
    flip(data_files(path)[-1], 100_000)
    message = ranks(2).fail(
        dist_ckpt.CheckpointCorruptError, convert_on, path, tmp_path / "z", target
    )
    assert "Checksum mismatch" in message
    with pytest.raises(dist_ckpt.CheckpointNotFoundError):
        dist_ckpt.open_checkpoint(tmp_path / "z")


def test_ranks_share_a_verification(ranks, path):
    for file in data_files(save_sample(path)):
        flip(file, 100_000)
    (first, (done, _)), (second, (rest, _)) = ranks(2).run(verify_on, path)
    assert first == second == tools.verify(path)
    assert len(first.problems) == 2
    assert 0 < done < done + rest == first.nbytes


def test_torchrun(path, tmp_path):
    """Each rank runs the command three times, since starting the ranks is what takes time."""
    script = tmp_path / "thrice.py"
    script.write_text(f"""
import os, sys
from dist_ckpt.tools.cli import main
convert = ["convert", {str(save_sample(path))!r}, {str(tmp_path / "out")!r}]
for arguments in (convert, convert, ["diff", *convert[1:]]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ended:
        os.write(1, f"exit {{ended.code}}\\n".encode())
""")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # Unlike subprocess, `timeout` sends SIGTERM, on which torchrun ends its ranks.
    result = subprocess.run(
        ["timeout", "100", *launcher, script],
        capture_output=True,
        text=True,
        env=environment,
        check=True,
    )
    lines = [line.split()[:2] for line in result.stdout.splitlines() if "Gloo" not in line]
    assert sorted(lines) == [
        ["SAME:", "12"],
        ["Wrote", "8"],
        *[["exit", "0"]] * 4,
        *[["exit", "2"]] * 2,
    ]
    assert result.stderr.count("error: ") == 1
    assert "Traceback" not in result.stderr


def measure(rank, source, folder):
    def each(memory):
        for target in ("torch_dist", "zarr", "safetensors", "torch"):
            out = folder / target
            yield (
                target,
                lambda o=out, t=target: tools.convert(source, o, t, memory=memory, dtype="bf16"),
            )
        yield (
            "reshard",
            lambda: tools.reshard(source, folder / "cut", shards=2, axis=1, memory=memory),
        )
        yield "verify", lambda: tools.verify(source, finite=True, memory=memory)
        yield "diff", lambda: tools.diff(source, folder / "torch", memory=memory)

    return {name: added_memory_mb(work) for name, work in each("16MB")}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_far_larger_than_the_memory_limit(ranks, tmp_path):
    torch.save({"w": torch.rand(1, 4096).expand(6144, -1).contiguous()}, tmp_path / "w.pt")
    [added] = ranks(1).run(measure, tmp_path / "w.pt", tmp_path)
    assert max(added.values()) < 40, added  # The tensor has 96 MB, and 48 MB once it is cast.
