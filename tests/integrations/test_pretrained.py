"""`load_pretrained` and `save_pretrained`, by bits and logits, with transformers as the control."""

import json
import os
import shutil
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers import core_model_loading as rules
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.distributed import DistributedConfig

import dist_ckpt
from dist_ckpt import (
    CheckpointExistsError,
    CheckpointingException,
    CheckpointLayoutError,
    CheckpointNotFoundError,
    CheckpointWarning,
)
from dist_ckpt.huggingface import load_pretrained, save_pretrained
from tests.support.async_support import until
from tests.support.helpers import added_memory_mb, count_reads, needs_full_fsdp2, warnings_of
from tests.support.pretrained import (
    FAMILIES,
    SMOL,
    differing,
    logits,
    on_meta,
    opened,
    shard,
    tiny,
    weights,
)
from tests.support.s3_proxy import Proxy

pytestmark = [needs_full_fsdp2, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        tiny(family).save_pretrained(root / family, max_shard_size="40KB")
    return {family: root / family for family in FAMILIES}


def stored(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def load_and_save(rank, source, target, layout, dtype=torch.float32):
    model, control = shard(on_meta(source, dtype=dtype), layout), opened(source, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        reads = count_reads(patch)
        load_pretrained(model, source)
    assert differing(weights(model), weights(control)) == []
    # Tensor parallelism adds in another order.
    atol = 1e-5 if "tp" in layout else 0
    torch.testing.assert_close(logits(model), logits(control), rtol=0, atol=atol)
    save_pretrained(model, target, max_shard_size="30KB" if source != SMOL else "5GB")
    return sum(reads)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("layout", "size"), [("fsdp", 4), ("tp", 2), ("fsdp+tp", 4)])
def test_a_folder_goes_in_and_out_bit_for_bit(ranks, folders, path, family, layout, size):
    ranks(size).run(load_and_save, folders[family], path, layout)
    assert differing(stored(path), stored(folders[family])) == []
    assert torch.equal(logits(opened(path)), logits(tiny(family)))
    assert json.loads((path / "config.json").read_text()) == json.loads(
        (folders[family] / "config.json").read_text()
    )
    assert not list(path.glob(".*"))


@pytest.mark.timeout(600)  # The first run downloads the model.
def test_a_real_model_comes_by_name_and_each_rank_reads_its_half(ranks, path):
    world = ranks(2)
    world.start(load_and_save, SMOL, path, "fsdp", torch.bfloat16)
    replies = world.collect(500)
    assert all(is_done for is_done, _ in replies), replies
    files = list(path.glob("*.safetensors"))
    total = sum(file.stat().st_size for file in files)
    assert len(files) == 2
    assert all(0.49 < read / total < 0.51 for _, read in replies)
    model = opened(path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), logits(opened(SMOL)))


def measure_memory(rank, source, target):
    model = shard(on_meta(source))
    load = added_memory_mb(lambda: load_pretrained(model, source))
    return load, added_memory_mb(lambda: save_pretrained(model, target))


def test_no_rank_ever_holds_a_whole_tensor(ranks, tmp_path):
    tiny("llama", vocab_size=2_000_000).save_pretrained(tmp_path / "a")  # 244 MiB in one tensor.
    for load, save in ranks(4).run(measure_memory, tmp_path / "a", tmp_path / "b"):
        assert load < 61 + 50 and save < 100
    assert differing(stored(tmp_path / "a"), stored(tmp_path / "b")) == []


def in_transformers_own_layout(rank, source, target, settings):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    try:
        config = DistributedConfig(**settings)
        model = AutoModelForCausalLM.from_pretrained(source, distributed_config=config)
    finally:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    expected = logits(model)
    save_pretrained(model, target)
    for parameter in model.parameters():
        parameter.detach().zero_()
    load_pretrained(model, source)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("settings", [{"tp_size": 2}, {"fsdp_size": 2}])
def test_the_layouts_of_transformers_cut_through_experts(ranks, tmp_path, settings):
    tiny("qwen3_moe", vocab_size=64).save_pretrained(tmp_path / "a")
    ranks(2).run(in_transformers_own_layout, tmp_path / "a", tmp_path / "b", settings)
    assert differing(stored(tmp_path / "a"), stored(tmp_path / "b")) == []


def use_odd_rules():
    """Every kind of rule: those that cut and join, and one that needs whole tensors."""
    odd = [
        rules.WeightConverter(
            "self_attn.kv.weight",
            ["self_attn.k_proj.weight", "self_attn.v_proj.weight"],
            [rules.Chunk(0)],
        ),
        rules.WeightConverter("mlp.up.weight", "mlp.up_proj.weight", [rules.Transpose(0, 1)]),
        rules.WeightConverter("q_proj.weight", "q_proj.weight", [rules.Interleave(0)]),
    ]
    register_checkpoint_conversion_mapping("granite", odd, overwrite=True)


def load_and_save_with_odd_rules(rank, *arguments):
    use_odd_rules()
    load_and_save(rank, *arguments)


def test_rules_that_split_transpose_and_interleave(ranks, tmp_path):
    use_odd_rules()
    model = tiny("granite")
    model.save_pretrained(tmp_path / "a")
    key = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(stored(tmp_path / "a")[key], model.state_dict()[key])
    ranks(4).run(load_and_save_with_odd_rules, tmp_path / "a", tmp_path / "b", "fsdp+tp")
    assert differing(stored(tmp_path / "a"), stored(tmp_path / "b")) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_one_process_keeps_ties_and_casts(folders, family):
    model = on_meta(folders[family], dtype=torch.bfloat16)
    with pytest.warns(CheckpointWarning, match="bfloat16"):
        load_pretrained(model, folders[family])
    assert torch.equal(logits(model), logits(opened(folders[family], dtype=torch.bfloat16)))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")


def test_after_to_empty_the_buffers_are_computed_and_a_broken_tie_is_told(folders, path):
    model = on_meta(folders["llama"]).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(7)
    with pytest.warns(CheckpointWarning, match="two tensors"):
        load_pretrained(model, folders["llama"])
    assert torch.equal(logits(model), logits(tiny("llama")))
    model.lm_head.weight.data += 1
    save_pretrained(model, path)
    assert torch.equal(logits(opened(path)), logits(model))


def wrapped(rank, source, target):
    model = on_meta(source)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    load_pretrained(torch.compile(model), source)
    save_pretrained(shard(model, "ddp"), target, max_shard_size="30KB")


def test_wrappers_do_not_matter(ranks, folders, path):
    ranks(2).run(wrapped, folders["mixtral"], path)
    assert differing(stored(path), stored(folders["mixtral"])) == []


def with_a_new_head(rank, source, strict):
    torch.manual_seed(rank)
    model = shard(on_meta(source, AutoModelForSequenceClassification, num_labels=4))
    _, messages = warnings_of(load_pretrained, model, source, strict=strict)
    return weights(model), messages


def test_a_new_head_is_refused_or_initialized(ranks, folders):
    source = folders["mixtral"]
    assert "score.weight" in ranks(2).fail(CheckpointLayoutError, with_a_new_head, source, True)
    [(loaded, messages), _] = ranks(2).run(with_a_new_head, source, False)
    head, expected = loaded.pop("score.weight"), weights(tiny("mixtral"))
    assert differing(loaded, {name: expected[name] for name in loaded}) == []
    assert 0.01 < head.std() < 0.03 and len(head.unique()) == head.numel()
    assert "score.weight" in messages[0] and "lm_head.weight" in messages[1]


def test_a_base_model_and_one_with_a_head_open_each_other(folders, path):
    base = on_meta(folders["llama"], AutoModel)
    load_pretrained(base, folders["llama"])
    save_pretrained(base, path)
    model = on_meta(path)
    load_pretrained(model, path)
    assert torch.equal(logits(model), logits(tiny("llama")))


def test_pickled_weights_fused_experts_and_training_checkpoints_load(folders, tmp_path):
    source, original = folders["mixtral"], tiny("mixtral")
    (tmp_path / "pickled").mkdir()
    torch.save(stored(source), tmp_path / "pickled/pytorch_model.bin")
    original.save_pretrained(tmp_path / "fused", save_original_format=False)
    dist_ckpt.save({"model": original, "step": 3}, tmp_path / "training")
    for name in ("pickled", "fused", "training"):
        load_pretrained(model := on_meta(source), tmp_path / name)
        assert torch.equal(logits(model), logits(original))


def test_the_generation_config_travels(tmp_path):
    original = tiny("llama")
    original.generation_config.eos_token_id = [5, 9]
    original.save_pretrained(tmp_path / "a")
    load_pretrained(model := on_meta(tmp_path / "a"), tmp_path / "a")
    save_pretrained(model, tmp_path / "b")
    assert opened(tmp_path / "b").generation_config.eos_token_id == [5, 9]


def without(*parts):
    return lambda tensors: {k: t for k, t in tensors.items() if not any(p in k for p in parts)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("1.block_sparse_moe.experts.4.w1"), "Cannot convert .*gate_up_proj"),
        (without("experts.4."), r"gate_up_proj is \(11, 80, 32\) here and \(10, 80, 32\) there"),
        (without("experts."), "lacks the weights .*experts"),
        (lambda t: t | {"model.norm.weight": torch.ones(3)}, "model.norm.weight is"),
        (lambda t: t | {"norm.weight": torch.ones(32)}, "Several stored tensors"),
    ],
)
def test_files_that_do_not_fit_change_nothing(folders, tmp_path, change, message):
    save_file(change(stored(folders["mixtral"])), tmp_path / "model.safetensors")
    model = tiny("mixtral", seed=1)
    with pytest.raises(CheckpointLayoutError, match=message):
        load_pretrained(model, tmp_path)
    assert torch.equal(logits(model), logits(tiny("mixtral", seed=1)))


def test_what_cannot_be_loaded_rightly_is_refused(folders, tmp_path):
    source = folders["llama"]
    with pytest.raises(CheckpointNotFoundError):
        load_pretrained(on_meta(source), tmp_path / "nothing")
    with pytest.raises(CheckpointLayoutError, match="no plain transformers model"):
        load_pretrained(torch.nn.Linear(2, 2), source)

    model = on_meta(source)
    model.register_buffer("mask", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(CheckpointLayoutError, match="give values to mask"):
        load_pretrained(model, source)
    model.mask = torch.arange(3.0)
    load_pretrained(model, source)
    assert model.mask.tolist() == [0, 1, 2]

    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "untied")
    with pytest.raises(CheckpointLayoutError, match="differ in the checkpoint"):
        load_pretrained(on_meta(source), tmp_path / "untied")

    quantized = shutil.copytree(source, tmp_path / "quantized")
    (quantized / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(CheckpointLayoutError, match="quantized"):
        load_pretrained(on_meta(source), quantized)


def test_saving_replaces_the_model_and_spares_other_files(path):
    tiny("llama").save_pretrained(path)
    (path / "tokenizer.json").write_text("{}")
    for seed in (1, 2):
        save_pretrained(tiny("mixtral", seed), path)
        assert torch.equal(logits(opened(path)), logits(tiny("mixtral", seed)))
        assert len(list(path.glob("*.safetensors"))) == 1
    assert (path / "tokenizer.json").exists()


def save_badly(rank, path, fault):
    model = tiny("llama")
    if fault == "stage":
        del model.model.layers[rank]
        model.model.layers.insert(rank, torch.nn.Identity())
    if fault == "meta" and rank:
        model.to("meta")
    save_pretrained(model, path / str(rank) if fault == "folders" else path)


def test_what_cannot_be_saved_is_refused_on_all_ranks(ranks, path):
    for fault, words in {"stage": "pipeline", "meta": "meta", "folders": "different"}.items():
        assert words in ranks(2).fail(CheckpointingException, save_badly, path, fault)
        assert not path.exists()
    dist_ckpt.save({"step": 1}, path)
    ranks(2).fail(CheckpointExistsError, save_badly, path, None)
    assert dist_ckpt.load({}, path)["step"] == 1


def new_model(has_new_config):
    return tiny("llama", 1, **{"rms_norm_eps": 0.1} if has_new_config else {})


def is_killed_saving(path, has_new_config, countdown):
    """In a child, which dies just before that many calls have changed a name."""
    model = new_model(has_new_config)
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return bool(code)
    calls = iter(range(countdown))

    def counted(real):
        def call(name, *args, **kwargs):
            if "/save-" not in str(name) and not kwargs and next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(name, *args, **kwargs)

        return call

    try:
        os.replace, os.unlink = counted(os.replace), counted(os.unlink)
        save_pretrained(model, path, max_shard_size="40KB")
        os._exit(0)
    finally:
        os._exit(1)


def kill_at_every_point(rank, path, has_new_config):
    known = {"old": logits(tiny("llama")), "new": logits(new_model(has_new_config))}
    seen = []
    while True:
        save_pretrained(tiny("llama"), path)
        assert len(os.listdir(path)) == 4  # What the killed save left is gone.
        is_killed = is_killed_saving(path, has_new_config, len(seen))
        if (path / "config.json").exists():
            found = logits(opened(path))
            seen += [next(name for name, own in known.items() if torch.equal(own, found))]
        else:
            seen += ["closed"]
        if not is_killed:
            return list(dict.fromkeys(seen))


def test_a_killed_save_never_leaves_a_mixture(ranks, path):
    assert ranks(1).run(kill_at_every_point, path, False) == [["old", "new"]]
    assert ranks(1).run(kill_at_every_point, path, True) == [["old", "closed", "new"]]


def through_a_bucket(rank, source, url, options):
    load_pretrained(model := shard(on_meta(source)), source)
    save_pretrained(model, url, max_shard_size="100KB", storage_options=options)
    load_pretrained(model := shard(on_meta(source)), url, storage_options=options)
    assert torch.equal(logits(model), logits(opened(source)))


def test_a_bucket_serves_as_a_folder(ranks, folders, s3):
    url = s3.url("model")
    ranks(2).run(through_a_bucket, folders["qwen3_moe"], url, s3.options)
    assert not [key for key in s3.keys(url) if "draft" in key]


def test_an_index_that_reaches_the_bucket_after_its_timeout_finds_its_files(s3):
    url, may_pass = s3.url("model"), threading.Event()
    save_pretrained(tiny("llama", 0), url, storage_options=s3.options)
    store = dist_ckpt.open_store(url, s3.options)
    before = store.read_bytes(index := "model.safetensors.index.json")

    def hold(request):
        if request.method == "PUT" and request.path.endswith(index):
            may_pass.wait(60)

    with Proxy(s3) as proxy:
        proxy.rule = hold
        with pytest.raises(dist_ckpt.CheckpointTimeoutError):
            save_pretrained(new := tiny("llama", 1), url, storage_options=proxy.options, timeout=3)
        may_pass.set()
        until(lambda: store.head(index, len(before)).data != before)
    load_pretrained(model := tiny("llama", 2), url, storage_options=s3.options)
    assert not differing(weights(model), weights(new))
