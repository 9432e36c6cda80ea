"""Train a small GPT, save it in the background, resume under another layout, and compare losses.

checkpoint.py holds every use of dist_ckpt.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 40
SAVE_AT = 20
# The layouts add in different orders, so float32 losses agree only up to rounding.
TOLERANCE = 1e-5


def train(folder: Path, tp: int, pp: int, *options: str) -> dict[int, float]:
    """Run train.py on tp * pp ranks, and return the loss of each step."""
    losses = folder / f"losses-tp{tp}-pp{pp}.json"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={tp * pp}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--log-dir={folder / 'logs'}",
        str(Path(__file__).with_name("train.py")),
        *(f"--tp={tp}", f"--steps={STEPS}", f"--losses={losses}"),
        *(f"--checkpoint={folder / 'checkpoint'}", *options),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    if subprocess.run(command, env=environment).returncode:
        sys.exit(f"FAILED: training as TP{tp} x PP{pp} stopped with the error above")
    return {int(step): loss for step, loss in json.loads(losses.read_text()).items()}


def compare(original: dict[int, float], resumed: dict[int, float]) -> None:
    if list(resumed) != list(range(SAVE_AT + 1, STEPS + 1)):
        sys.exit(f"FAILED: the resumed run took the steps {list(resumed)}")
    gaps = {step: abs(loss - original[step]) for step, loss in resumed.items()}

    print(f"\n{'step':>4}  {'uninterrupted':>13}  {'resumed':>9}  {'difference':>10}")
    for step, loss in original.items():
        row = f"{step:4}  {loss:13.6f}"
        if step in resumed:
            print(f"{row}  {resumed[step]:9.6f}  {gaps[step]:10.1e}")
        elif step == SAVE_AT:
            print(f"{row}  <- saved")
        elif step == 1 or step % 5 == 0:
            print(row)

    # Written this way round, a NaN fails too.
    wrong = [step for step, gap in gaps.items() if not gap <= TOLERANCE]
    if wrong:
        sys.exit(f"\nFAILED: the losses differ by more than {TOLERANCE:.0e} at the steps {wrong}")
    print(
        f"\nOK: all {len(gaps)} resumed losses match "
        f"(largest difference {max(gaps.values()):.1e}, tolerance {TOLERANCE:.0e})"
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="dist_ckpt-demo-") as folder:
        print(f"Training {STEPS} steps as TP2 x PP2, saving after step {SAVE_AT} ...", flush=True)
        original = train(Path(folder), 2, 2, "--seed=1", f"--save-at={SAVE_AT}")
        print("Resuming as TP3 x PP1, in a model with other initial weights ...", flush=True)
        resumed = train(Path(folder), 3, 1, "--seed=7", "--resume")
    compare(original, resumed)


if __name__ == "__main__":
    main()
