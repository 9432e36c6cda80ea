"""The examples for FSDP2 and Lightning, started as a user starts them."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import dist_ckpt

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.timeout(300)


def run(*arguments, gpus=""):
    """The output. Once a "step" is reported, the next must follow, or every process end, soon."""
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, reported = "", time.monotonic()
            for line in process.stdout:
                output += line
                reported = time.monotonic() if re.search(r"step \d+: ", line) else reported
            assert process.wait() == 0, output
            assert time.monotonic() - reported < 45, output
            assert not psutil.wait_procs(list(session_of(process.pid)), 30)[1]
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
    return output


def session_of(leader):
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                yield process


def test_lightning_exits_promptly_with_persistent_workers(tmp_path):
    script = EXAMPLES / "lightning_trainer.py"

    output = run(script, tmp_path, "--devices", 2, "--epochs", 3)

    names = sorted(entry.name for entry in tmp_path.iterdir())
    assert names == ["epoch=1-step=16.ckpt", "epoch=2-step=24.ckpt", "last.ckpt"]
    assert all(dist_ckpt.check_is_distributed_checkpoint(tmp_path / name) for name in names)
    assert float(re.search(r"step 24: the best model's loss is (\S+)", output)[1]) < 0.5


@pytest.mark.gpu
def test_lightning_resumes_on_a_gpu(tmp_path):
    script = EXAMPLES / "lightning_trainer.py"
    run(script, tmp_path, "--devices", 1, "--epochs", 2, gpus="0")

    output = run(script, tmp_path, "--devices", 1, "--epochs", 3, gpus="0")

    assert "used: True" in output and "Restored all states" in output
    assert float(re.search(r"step 48: the best model's loss is (\S+)", output)[1]) < 0.5


@pytest.mark.parametrize("gpus", ["", pytest.param("0", marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_fsdp2_resumes_on_one_process(tmp_path, gpus):
    def losses(processes, steps, gpus=""):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        program = [EXAMPLES / "fsdp2.py", tmp_path, steps]
        output = run(*launcher, "--nproc-per-node", processes, *program, gpus=gpus)
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    first, second = losses(2, 25), losses(1, 40, gpus)

    assert (list(first), list(second)) == ([10, 20, 25], [30, 40])
    assert second[30] < first[10] / 3
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["step-30", "step-40"]
