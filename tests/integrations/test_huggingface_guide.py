"""The guide from a pretrained model to an exported folder, run as it is printed."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import dist_ckpt
from tests.packaging.test_manual import ROOT, blocks
from tests.support.helpers import needs_full_fsdp2
from tests.support.pretrained import logits, opened, tiny
from tests.support.programs import run_program

PAGE = "docs/huggingface.md"
pytestmark = needs_full_fsdp2


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_the_model_learns_its_sentence_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    [commands] = blocks(PAGE, "bash")
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = run_program(["bash", "-ec", commands], PATH=programs)
    assert len(re.findall(r"\{'loss'", output)) == 6  # The second run did not start anew.
    assert [path.name for path in Path("runs/smol").glob("checkpoint-*")] == ["checkpoint-6"]

    names = {}
    exec(blocks(PAGE, "python")[0], names)
    assert "marmalade" in names["answer"]["generated_text"]
    saved = dist_ckpt.open_checkpoint("runs/smol/checkpoint-6")
    for name, weight in names["generate"].model.named_parameters():
        assert torch.equal(weight, saved.read_tensor(f"model.{name}"))


def load_and_save(rank, folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        exec(blocks(PAGE, "python")[1], {"name": "base"})
    finally:
        os.chdir(before)


def test_the_snippet_for_sharded_models_keeps_the_logits(ranks, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    ranks(2).run(load_and_save, tmp_path)
    assert torch.equal(logits(opened(tmp_path / "tuned")), logits(tiny("llama")))
