"""`export` and `import`, judged by the logits of stock Megatron and of transformers."""

import os

import pytest
import torch

from tests.packaging.test_manual import blocks
from tests.support import megatron_models as megatron
from tests.support.command import refused, run, run_json
from tests.support.megatron_trainer import Worlds
from tests.support.models import folder_logits, logits, pretrained_folder, tiny_model

pytestmark = pytest.mark.timeout(400)

RELEASE = os.environ.get("MEGATRON_TRAINER", "0.19.2")
DP, TP, PP = "", "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP = "--expert-model-parallel-size 2"
# A Qwen2, as someone would start it without ever having seen the model folder.
QWEN2 = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 8 --swiglu
    --group-query-attention --num-query-groups 4 --normalization RMSNorm --norm-epsilon 1e-6
    --position-embedding-type rope --max-position-embeddings 64 --disable-bias-linear
    --add-qkv-bias --untie-embeddings-and-output-weights --init-method-std 0.3
"""


@pytest.fixture(scope="module")
def worlds():
    running = Worlds()
    yield running
    running.close()


@pytest.fixture
def stock(worlds):
    return worlds(RELEASE, False)


def assert_same_logits(from_ranks, expected, tolerance=1e-4):
    actual = torch.tensor(from_ranks[-1])[..., : expected.shape[-1]]
    assert expected.std() > 0.5
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def imported(folder, destination, *options):
    flags = run_json("import", folder, destination, *options)["megatron_flags"]
    return " ".join(["--load", str(destination), *flags])


def test_a_model_that_megatron_made_at_tp_2_gives_its_logits(stock, tmp_path):
    tiny_model("qwen2").config.save_pretrained(tmp_path / "config")
    stock.run(megatron.start, f"{QWEN2} {TP} --use-distributed-optimizer --save {tmp_path}/run")
    trained = stock.run(megatron.step_and_save)
    done = run_json(
        "export", tmp_path / "run", tmp_path / "out", "--config-from", tmp_path / "config"
    )
    assert_same_logits(trained, folder_logits(tmp_path / "out"))
    assert any("rows 97 to 255 of embedding.word_embeddings" in note for note in done["notes"])
    assert not any("no Megatron args" in note for note in done["notes"])
    [line] = done["left_out"]
    assert "optimizer.*" in line


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("llama", DP),
        ("llama", TP),
        ("llama", PP),
        ("llama3", TP),
        ("llama_biases", TP),
        ("mistral", TP),
        ("qwen2", PP),
        ("qwen3", TP),
        ("qwen3_moe", EP),
        ("qwen3_moe", TP),
        ("qwen3_moe", PP),
        ("qwen3_mixed", EP),
    ],
)
def test_megatron_starts_from_an_import_and_its_next_save_exports(stock, tmp_path, variant, layout):
    model = tiny_model(variant)
    model.save_pretrained(tmp_path / "model")
    flags = imported(tmp_path / "model", tmp_path / "start")
    started = stock.run(megatron.start, f"{flags} {layout} --save {tmp_path}/run")
    assert_same_logits(started, logits(model))

    trained = stock.run(megatron.step_and_save)
    assert (torch.tensor(trained[-1]) - torch.tensor(started[-1])).abs().max() > 0.1
    run("export", tmp_path / "run", tmp_path / "out", "--config-from", tmp_path / "model")
    assert_same_logits(trained, folder_logits(tmp_path / "out"))


def test_the_manuals_rules_for_mixtral_give_its_logits(stock, tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "rules.toml").write_text(*blocks("docs/export.md", "toml"))
    flags = imported(tmp_path / "model", tmp_path / "start", "--rules", tmp_path / "rules.toml")
    assert_same_logits(stock.run(megatron.start, f"{flags} {EP}"), logits(model))


def test_keys_for_each_layer_serve_a_list_of_expert_layers(stock, tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "model")
    flags = imported(tmp_path / "model", tmp_path / "start", "--per-layer")
    for more in ("--moe-layer-freq [1,1]", PP):
        assert_same_logits(stock.run(megatron.start, f"{flags} {more}"), logits(model))


@pytest.mark.parametrize("metadata", [{}, {"singleton_local_shards": True}])
@pytest.mark.parametrize("variant", ["qwen2", "qwen3_moe"])
def test_a_folder_as_nemo_lays_it_out_exports_with_a_note(stock, tmp_path, variant, metadata):
    model = tiny_model(variant)
    model.save_pretrained(tmp_path / "model")
    stock.run(megatron.start, f"{imported(tmp_path / 'model', tmp_path / 'start')} {TP}")
    (weights := tmp_path / "nemo/weights").mkdir(parents=True)
    stock.run(megatron.save_model_alone, weights, "module.", metadata)
    done = run("export", tmp_path / "nemo", tmp_path / "out", "--config-from", tmp_path / "model")
    assert "note: The checkpoint has no Megatron args" in done.stderr
    assert torch.equal(folder_logits(tmp_path / "out"), logits(model))


def test_what_only_megatrons_args_show_is_refused_by_name(stock, tmp_path):
    tiny_model("qwen2").config.save_pretrained(tmp_path / "config")
    variant = "--rotary-interleaved --rotary-base 500 --norm-epsilon 0.1"
    stock.run(megatron.start, f"{QWEN2} {variant} --save {tmp_path}/run")
    stock.run(megatron.step_and_save)
    line = refused(
        "export", tmp_path / "run", tmp_path / "out", "--config-from", tmp_path / "config"
    )
    for conflict in (
        "rotary_interleaved is True",
        "rotary_base is 500, not 10000",
        "epsilon is 0.1",
    ):
        assert conflict in line
    assert not (tmp_path / "out").exists()


def test_megatron_starts_from_a_pretrained_model(stock, tmp_path):
    flags = imported(pretrained_folder(), tmp_path / "start")
    started = stock.run(megatron.start, f"{flags} {PP} --no-initialization")
    assert_same_logits(started, folder_logits(pretrained_folder(), dtype=torch.float32), 2e-3)


def test_the_oldest_release_loads_an_import(worlds, tmp_path):
    model = tiny_model("qwen2")
    model.save_pretrained(tmp_path / "model")
    run("import", tmp_path / "model", tmp_path / "start")
    loaded = worlds("0.13.1", False).run(megatron.load_without_trainer, tmp_path / "start/release")
    assert_same_logits(loaded, logits(model))
