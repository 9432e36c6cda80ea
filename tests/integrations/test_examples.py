"""Runs the examples as a user would, and reads what they report."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.programs import run_program

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(script, temporary):
    output = run_program([sys.executable, str(EXAMPLES / script)], TMPDIR=str(temporary))
    assert not list(temporary.glob("dist_ckpt-*"))
    return output


@pytest.mark.timeout(240)
def test_demo_learns_and_resumes_under_another_layout(tmp_path):
    output = run_example("demo/run.py", tmp_path)

    rows = re.findall(r"^ *(\d+) +(\d+\.\d+)(?: +(\d+\.\d+))?", output, re.MULTILINE)
    original = {int(step): float(loss) for step, loss, _ in rows}
    resumed = {int(step): float(loss) for step, _, loss in rows if loss}
    assert original[40] < original[20] / 2 < original[1] / 4
    assert resumed == pytest.approx({step: original[step] for step in range(21, 41)}, abs=1e-5)
    assert float(re.search(r"stalled training for (\S+) ms", output)[1]) > 0
    assert output.index("stalled training") < output.index("written in the background")
    assert "OK: all 20 resumed losses match" in output


@pytest.mark.timeout(480)  # The first run downloads the model.
def test_gpt2_survives_resharding(tmp_path):
    output = run_example("reshard_gpt2.py", tmp_path)

    assert "TP2 x PP2: saved, with the vocabulary padded to 50432" in output
    assert "TP3 x PP1: all shards are bit-identical, with zeros padding to 50304" in output
    assert float(re.search(r"logits match \(largest difference (\S+),", output)[1]) <= 1e-3
    assert "One process: all 149 tensors and the logits are bit-identical" in output
    assert output.rstrip().endswith("-> ' Paris'")
