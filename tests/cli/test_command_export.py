"""`export` and `import` in one process: what they give, and what they refuse."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import tools
from tests.support.command import assert_same, refused, run, run_json, save_plain, snapshot
from tests.support.helpers import added_memory_mb, data_files, flip
from tests.support.models import (
    FAMILIES,
    VARIANTS,
    edit_config,
    folder_logits,
    folder_weights,
    logits,
    tiny_model,
)

QKV = "decoder.layers.self_attention.linear_qkv.weight"
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(variant, **changes):
    model = tiny_model(variant, **changes)
    model.save_pretrained("base")
    return model


def megatron_tensors(variant, **changes):
    base(variant, **changes)
    tools.import_model("base", "start")
    return dist_ckpt.load_plain_tensors("start/release")


def export_refused(source, *options):
    line = refused("export", source, "out", "--config-from", "base", *options)
    assert not snapshot("out")
    return line


@pytest.mark.parametrize("options", [(), ("--per-layer",)])
@pytest.mark.parametrize("variant", FAMILIES)
def test_import_followed_by_export_returns_the_same_bits(variant, options):
    # Rows of 2 kB, so that with 1MB pieces end within heads, groups and experts.
    model = tiny_model(variant, hidden_size=512, num_hidden_layers=3).bfloat16()
    model.model.norm.weight.data[:3] = torch.tensor([float("nan"), -0.0, float("inf")])
    model.save_pretrained("base", max_shard_size="300kB")
    run("import", "base", "start", "--memory=1MB", *options)
    run("export", "start", "out", "--memory=1MB", "--shard-size=200kB")
    assert_same(folder_weights("out"), folder_weights("base"))
    assert snapshot("out")["config.json"] == snapshot("base")["config.json"]


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_module_with_its_optimizer_gives_its_logits(variant):
    base(variant, seed=1)
    model = tiny_model(variant)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    model(torch.tensor([[1, 2, 3]]), labels=torch.tensor([[1, 2, 3]])).loss.backward()
    optimizer.step()
    dist_ckpt.save({"model": model, "optimizer": optimizer}, "saved")
    done = run_json("export", "saved", "out", "--config-from", "base")
    assert torch.equal(folder_logits("out"), logits(model))
    assert done["tensors"] == len(folder_weights("base"))
    [line] = done["left_out"]
    assert line.endswith(f"optimizer.* ({3 * len(optimizer.state)})")


def test_plain_tensors_under_wrappers_in_either_format():
    model = base("qwen3_moe")
    weights = {f"_orig_mod.{name}": own for name, own in model.state_dict().items()}
    dist_ckpt.save({"net": weights}, "saved")
    torch.save({"net": weights, "step": torch.tensor(3)}, "saved.pt")
    for source in ("saved", "saved.pt"):
        done = run_json("export", source, "out", "--config-from", "base", "--overwrite")
        assert torch.equal(folder_logits("out"), logits(model))
    assert done["left_out"] == ["Tensors that are not in the model: step"]


def test_one_of_several_models_is_chosen_by_its_prefix():
    policy, reference = base("llama"), tiny_model("llama", seed=1)
    dist_ckpt.save({"policy": policy, "reference": reference}, "saved")
    assert "'policy', 'reference' with --prefix" in export_refused("saved")
    assert "no model under 'critic'" in export_refused("saved", "--prefix=critic")
    done = run("export", "saved", "out", "--config-from=base", "--prefix=reference")
    assert torch.equal(folder_logits("out"), logits(reference))
    assert "left out: Tensors that are not in the model: policy.model." in done.stderr

    nested = policy.state_dict() | {"ema": reference.state_dict()}
    torch.save(nested, "nested.pt")
    run("export", "nested.pt", "outer", "--config-from=base", "--prefix=")
    assert torch.equal(folder_logits("outer"), logits(policy))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 1}, "No rule takes 11 tensors: model.model.layers.1.self_attn."),
        ({"num_hidden_layers": 3}, "It lacks 21 weights: model.layers.2.input_layernorm.weight"),
        ({"num_local_experts": 2}, "gate_up_proj has the shape [4, 24, 32], not [2, 24, 32]"),
        ({"num_key_value_heads": 2}, "k_proj.weight has the shape [32, 32], not [16, 32]"),
        ({"model_type": "qwen3"}, "model.model.layers.*.mlp.experts.gate_up_proj (2)"),
        ({"vocab_size": 100}, "(if that is its vocabulary, set vocab_size to 97)"),
        ({"tie_word_embeddings": True}, "model.lm_head.weight differ"),
        ({"model_type": "gpt2"}, "'gpt2', and there are rules only for llama, mistral"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_size": "32"}, "hidden_size is '32', and not a positive whole number"),
        ({"attention_bias": "false"}, "is the text 'false'"),
        ({"num_key_value_heads": 3}, "do not divide into 3 groups"),
        ({"decoder_sparse_step": 0}, "has_experts"),
        ({"num_hidden_layers": 10**12}, "asks for over 500,000 weights"),
    ],
)
def test_a_config_that_is_not_the_checkpoints_is_refused_by_name(changes, named):
    dist_ckpt.save({"model": base("qwen3_moe")}, "saved")
    edit_config("base", **changes)
    assert named in export_refused("saved")


@pytest.mark.parametrize("changes", [{"vocab_size": 40}, {"rope_parameters": {"rope_theta": 7}}])
def test_the_checkpoints_own_config_is_a_check_on_another(changes):
    dist_ckpt.save({"model": base("qwen2")}, "saved")
    shutil.copy("base/config.json", "saved")
    edit_config("base", **changes)
    line = export_refused("saved")
    assert "Leave out --config-from" in line and next(iter(changes))[:5] in line
    run("export", "saved", "out")


def test_stacked_tensors_with_further_layers_or_experts_are_refused():
    megatron_tensors("qwen3_moe")
    os.remove("start/release/config.json")  # As after a save by Megatron.
    edit_config("base", num_hidden_layers=1)
    assert "has the shape [2, 32], not [1, 32]" in export_refused("start")
    edit_config("base", num_hidden_layers=2, mlp_only_layers=[1])
    assert "No rule takes 3 tensors: decoder.layers.mlp.router" in export_refused("start")


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("decoder.layers.mlp.shared_experts.linear_fc1.weight", "--exclude leaves tensors out"),
        ("decoder.layers.mlp.router.expert_bias", "--rules adds rules"),
        ("mtp.layers.0.eh_proj.weight", "--rules adds rules"),
        ("decoder.layers.mlp.linear_fc1.adapter.linear_in.weight", "merge the adapters"),
    ],
)
def test_a_weight_without_a_rule_is_refused_until_it_is_excluded(key, advice):
    save_plain("saved", megatron_tensors("qwen3_moe") | {key: torch.ones(2, 3)})
    line = export_refused("saved")
    assert key in line and advice in line
    done = run_json("export", "saved", "out", "--config-from=base", "--exclude", key)
    assert done["left_out"] == [f"Tensors that are not in the model: {key}"]
    assert_same(folder_weights("out"), folder_weights("base"))


def test_what_is_absent_quantized_or_no_model_is_refused():
    tensors = megatron_tensors("qwen2")
    save_plain("absent", {key: own for key, own in tensors.items() if key != QKV})
    assert "It lacks 6 weights: model.layers.*.self_attn.q_proj.weight (2)" in export_refused(
        "absent"
    )
    save_plain("fp8", tensors | {QKV: tensors[QKV].to(torch.float8_e4m3fn)})
    assert f"{QKV} is float8_e4m3fn" in export_refused("fp8")
    save_plain("other", {"tok_embeddings.weight": torch.ones(2)})
    assert "holds no qwen2 model" in export_refused("other")
    assert "--config-from" in refused("export", "other", "out")
    assert "There is no" in refused("export", "other", "out", "--config-from=other")
    assert "no model folder" in refused("import", "other", "out")
    refused("import", "nothing", "out", code=3)


def test_padding_is_dropped_with_a_note():
    tensors = megatron_tensors("qwen2")
    for key in (EMBEDDING, "output_layer.weight"):
        tensors[key] = torch.cat([tensors[key], torch.rand(31, 32)])
    done = run("export", save_plain("saved", tensors), "out", "--config-from=base")
    assert f"rows 97 to 127 of {EMBEDDING}, rows 97 to 127 of output_layer.weight" in done.stderr
    assert_same(folder_weights("out"), folder_weights("base"))


def test_ties_follow_the_config():
    model = base("llama")
    dist_ckpt.save({"model": model}, "once")
    torch.save(model.state_dict(), "twice.pt")
    run("export", "twice.pt", "tied", "--config-from=base")
    assert_same(folder_weights("tied"), folder_weights("base"))

    edit_config("base", tie_word_embeddings=False)
    run("export", "once", "untied", "--config-from=base")
    assert "lm_head.weight" in folder_weights("untied")
    assert torch.equal(folder_logits("untied"), logits(model))


def test_copies_that_differ_in_their_last_element_are_refused():
    tensors = megatron_tensors("qwen3_moe")
    tensors["decoder.layers.pre_mlp_layernorm.weight"][-1, -1] += 1
    assert "both are model.layers.1.post_attention" in export_refused(save_plain("saved", tensors))


@pytest.mark.parametrize(
    "conflict",
    [
        {"layernorm_zero_centered_gamma": True},
        {"apply_layernorm_1p": True},
        {"attention_output_gate": True},
        {"moe_mlp_glu_interleave_size": 4},
        {"moe_router_pre_softmax": True},
        {"moe_router_topk_scaling_factor": 2.5},
        {"norm_epsilon": 1e-5},
        {"window_size": [4, 0]},
        {"use_rope_scaling": True},
        {"num_query_groups": 2},
    ],
    ids=str,
)
def test_args_that_describe_another_model_are_refused(conflict):
    tensors = megatron_tensors("qwen3_moe")
    agreeing = {
        "num_attention_heads": 8,
        "moe_router_topk_scaling_factor": 1.0,
        "window_size": None,
    }
    save_plain("saved", tensors, args=argparse.Namespace(**agreeing | conflict))
    assert f": {next(iter(conflict))} is " in export_refused("saved")
    save_plain("saved", tensors, args=argparse.Namespace(**agreeing))
    assert "no Megatron args" not in run("export", "saved", "out", "--config-from=base").stderr


def test_the_config_names_the_dtype_of_the_weights():
    model = tiny_model("qwen2")
    tiny_model("qwen2").bfloat16().save_pretrained("base")
    dist_ckpt.save({"model": model}, "saved")
    assert "The weights are float32" in run("export", "saved", "out", "--config-from=base").stderr
    assert torch.equal(folder_logits("out"), logits(model))
    run("export", "saved", "cast", "--config-from=base", "--dtype=bf16")
    assert_same(folder_weights("cast"), folder_weights("base"))
    assert json.loads(snapshot("cast")["config.json"])["dtype"] == "bfloat16"
    assert "--dtype must be" in refused("export", "saved", "fp8", "--dtype=float8_e5m2")


def test_weights_of_several_dtypes_in_one_tensor_keep_their_values():
    base("qwen2")
    weights = folder_weights("base")
    for key, dtype in {"0.self_attn.q": torch.bfloat16, "1.self_attn.v": torch.float16}.items():
        name = f"model.layers.{key}_proj.weight"
        weights[name] = weights[name].to(dtype)
    save_file(weights, "base/model.safetensors")
    run("import", "base", "start")
    run("export", "start", "out")
    assert_same(folder_weights("out"), {key: own.float() for key, own in weights.items()})


def test_config_and_tokenizer_travel_and_other_files_are_named(tmp_path):
    dist_ckpt.save({"model": base("llama")}, "saved")
    assert "note: No tokenizer files" in run("export", "saved", "bare", "--config-from=base").stderr
    travelling = ["tokenizer.model", "tokenizer_config.json", "chat_template.jinja", "LICENSE"]
    for name in (*travelling, "README.md", "trainer_state.json", "optimizer.pt"):
        (tmp_path / "base" / name).write_text(name)
    config = tmp_path / "base/config.json"
    config.write_text(config.read_text(), "utf-8-sig")  # transformers cannot read that.
    done = run_json("export", "saved", "out", "--config-from=base")
    assert done["notes"] == []
    assert done["left_out"] == [f"Files in {tmp_path}/base: README.md, trainer_state.json"]
    out = snapshot("out")
    assert out.keys() == {*travelling, "config.json", "generation_config.json", "model.safetensors"}
    assert all(out[name] == name.encode() for name in travelling)
    assert torch.equal(folder_logits("out"), logits(tiny_model("llama")))


def test_a_config_of_transformers_4_gives_the_same_flags():
    base("llama3")
    flags = run_json("import", "base", "new")["megatron_flags"]
    rope = json.loads(snapshot("base")["config.json"])["rope_parameters"]
    edit_config("base", "rope_parameters", rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert run_json("import", "base", "old")["megatron_flags"] == flags
    assert "--rotary-base 500000 --use-rope-scaling --rope-scaling-factor 32" in " ".join(flags)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        (
            {"rope_scaling": VARIANTS["llama3"][1]["rope_parameters"] | {"low_freq_factor": 2}},
            "bands",
        ),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "some_biases = false"),
        ({"use_sliding_window": True, "sliding_window": 4}, "use_sliding_window = false"),
    ],
)
def test_import_refuses_what_its_flags_cannot_express(changes, named):
    base("qwen3")
    edit_config("base", **changes)
    assert named in refused("import", "base", "start")


def test_import_replaces_only_an_import(tmp_path):
    base("llama")
    assert (
        f"Start Megatron with: --load {tmp_path}/start --num"
        in run("import", "base", "start").stdout
    )
    before = snapshot("start")
    assert "--overwrite" in refused("import", "base", "start")
    assert "inside the source" in refused("import", "base", "base/start")
    assert snapshot("start") == before

    base("llama", seed=1)
    run("import", "base", "start", "--overwrite")
    run("export", "start", "out")
    assert_same(folder_weights("out"), folder_weights("base"))

    (tmp_path / "start/latest_checkpointed_iteration.txt").write_text("500\n")
    before = snapshot("start")
    assert "a run at iteration 500" in refused("import", "base", "start", "--overwrite")
    assert snapshot("start") == before


def test_damage_leaves_the_destination_as_it_was(tmp_path):
    base("qwen2", vocab_size=4000)
    run("import", "base", "start")
    run("export", "start", "out")
    before = snapshot("out")
    flip(max(data_files("start/release"), key=lambda file: file.stat().st_size), 100_000)
    edit_config("base", pad_token_id=5)
    result = run("export", "start", "out", "--config-from=base", "--overwrite", code=4)
    assert "Checksum mismatch" in result.stderr
    assert snapshot("out") == before


def test_buckets(s3):
    base("qwen3_moe")
    model, start, out = s3.url("model"), s3.url("start"), s3.url("out")
    options = {"storage_options": s3.options}
    tools.export_model("base", model, **options)
    tools.import_model(model, start, **options)
    tools.export_model(start, out, config_from=model, **options)
    assert_same(dist_ckpt.load_plain_tensors(out, **options), folder_weights("base"))
    assert sorted(s3.keys(out)) == ["config.json", "generation_config.json", "model.safetensors"]


def both_ways(rank, folder, memory):
    steps = {"import": [], "export": []}
    tools.import_model(
        folder / "base",
        folder / "start",
        memory=memory,
        progress=lambda *s: steps["import"].append(s),
    )
    tools.export_model(
        folder / "start",
        folder / "out",
        shard_size="20kB",
        memory=memory,
        progress=lambda *s: steps["export"].append(s),
    )
    return steps


def test_ranks_share_the_work_and_report_progress(ranks, tmp_path):
    base("qwen2")
    first, second = ranks(2).run(both_ways, tmp_path, "1MB")
    assert_same(folder_weights("out"), folder_weights("base"))
    total = sum(own.nbytes for own in folder_weights("base").values())
    for verb in first:
        assert len(first[verb]) > 2 and first[verb] == sorted(first[verb])
        (done, share), (rest, _) = first[verb][-1], second[verb][-1]
        assert 0 < done == share < done + rest == total
    ranks(2).fail(dist_ckpt.CheckpointExistsError, both_ways, tmp_path, "1MB")


def measure(rank, folder):
    return added_memory_mb(lambda: both_ways(rank, folder, "16MB"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_far_larger_than_the_memory_limit(ranks, tmp_path):
    base("llama")
    edit_config("base", vocab_size=750_000)
    embedding = torch.rand(750_000, 32)  # 96 MB, and stored twice, so that it is also compared.
    twice = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.clone()}
    save_file(folder_weights("base") | twice, "large.safetensors")
    shutil.move("large.safetensors", "base/model.safetensors")
    [added] = ranks(1).run(measure, tmp_path)
    assert added < 40
    assert torch.equal(folder_weights("out")["model.embed_tokens.weight"], embedding)


WITHOUT_PEERS = """
import sys
sys.modules |= dict.fromkeys(["megatron", "transformers", "safetensors"])
from dist_ckpt import tools
tools.import_model("base", "start")
tools.export_model("start", "out")
"""


def test_neither_needs_megatron_or_transformers():
    base("qwen3_moe")
    subprocess.run([sys.executable, "-c", WITHOUT_PEERS], check=True, timeout=100)
    assert_same(folder_weights("out"), folder_weights("base"))
