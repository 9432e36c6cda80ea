"""The rules files that users write for `export` and `import`."""

import shlex
from pathlib import Path

import pytest
import torch

import dist_ckpt
from tests.packaging.test_manual import blocks
from tests.support.command import assert_same, refused, run, run_json
from tests.support.models import edit_config, folder_logits, folder_weights, logits, tiny_model

[MIXTRAL] = blocks("docs/export.md", "toml")
NORM = "[llama.weights.final_norm]\n"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rules(text, encoding="utf-8"):
    Path("rules.toml").write_text(text, encoding)
    return "--rules=rules.toml"


def test_the_manuals_commands_work():
    tiny_model("llama").save_pretrained("base")
    with dist_ckpt.CheckpointManager("run") as manager:
        manager.save(1, {"model": tiny_model("llama", seed=1)}, force=True)
    [commands] = blocks("docs/export.md", "bash")
    for line in commands.splitlines():
        run(*shlex.split(line, comments=True)[1:])
    assert torch.equal(folder_logits("tuned"), logits(tiny_model("llama", seed=1)))
    assert dist_ckpt.check_is_distributed_checkpoint("start/release")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MIXTRAL, "utf-8"),
        (MIXTRAL.replace("\n", "\r\n"), "utf-16"),
        (MIXTRAL.replace("[mixtral", "[Mixtral").replace("like", "LIKE"), "utf-8-sig"),
    ],
    ids=["as written", "Windows", "letter case"],
)
def test_the_manuals_rules_add_mixtral(text, encoding):
    model, option = tiny_model("mixtral"), rules(text, encoding)
    model.save_pretrained("base")
    dist_ckpt.save({"model": model}, "saved")
    run("export", "saved", "out", "--config-from=base", option)
    assert torch.equal(folder_logits("out"), logits(model))
    run("import", "base", "start", option)
    run("export", "start", "back", option)
    assert_same(folder_weights("back"), folder_weights("base"))


def test_a_change_reaches_the_families_that_are_like_it():
    tiny_model("qwen2").save_pretrained("base")
    edit_config("base", rope_scaling={"type": "yarn", "factor": 4.0})
    text = """
        [llama.uncovered]
        rope_type = false
        [llama.flags]
        --position-embedding-type = "'yarn'"
    """
    flags = run_json("import", "base", "start", rules(text))["megatron_flags"]
    assert "--position-embedding-type yarn" in " ".join(flags) and "rope" not in flags


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "it has no family"),
        ("[mine\n", "is not valid TOML"),
        ("[mine]\nlike = \u201cllama\u201d", "use straight quotes"),
        ('like = "llama"', "like must be a table"),
        ("[mine]", "[mine] has no weights"),
        ('[mine]\nlike = "lama"', "mine is like 'lama', but there are only llama"),
        ('[llama]\nlike = "qwen3"', "llama is like itself"),
        ("[llama.weight.o]", "has 'weight', but takes only"),
        ("[llama.weights.new]\nshape = [1]", "[llama.weights.new] lacks transformers, megatron"),
        (NORM + "megatron = 3", "must be a name or a list of names"),
        (NORM + 'megatron = "a.{block}.b"', "may hold only {layer}. and {expert}."),
        (NORM + 'megatron = "a.{layer}.b"', "must all have the same"),
        (NORM + "shape = [[1, 2]]", "one number of rows, or one for each name"),
        (NORM + 'shape = ["hidden size"]', "is not a formula"),
        (NORM + 'shape = ["len(model_type)"]', "may hold only names"),
        (NORM + 'shape = ["hiden_size"]', "lacks 'hiden_size', for llama.weights.final_norm"),
        (NORM + 'shape = ["hidden_size / 3"]', "not a positive whole number"),
        (NORM + 'padded = "no"', "true or false"),
        (NORM + "groups = 5", "do not divide into 5 groups"),
        (NORM + 'transformers = "model.embed_tokens.weight"', "Two rules of llama give"),
        (NORM + "when = false", "No rule takes 1 tensor: model.norm.weight"),
        ("[llama.values]\nhas_qknorm = true", "no formula uses llama.values.has_qknorm"),
        ('[llama.values]\nq_rows = "q_rows + 1"', "depends on itself"),
        ('[llama.weights.head]\ntied_to = "model.norm.weight"', "no weight of the same shape"),
        (NORM + 'megatron = "embedding.word_embeddings.weight"', "two different shapes"),
        (
            "[llama.weights.mlp_norm]\n"
            'megatron = "decoder.layers.{layer}.self_attention.linear_qkv.layer_norm_weight"',
            "linear_qkv.layer_norm_weight twice",
        ),
    ],
)
def test_a_mistake_in_the_rules_is_named(text, named):
    tiny_model("llama").save_pretrained("base")
    assert named in refused("import", "base", "start", rules(text))
    assert not Path("start").exists()
