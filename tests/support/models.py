"""Tiny transformers models of each family, and the logits by which exports are judged."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

TOKENS = torch.tensor([[3, 96, 41, 7, 0, 58, 19, 88]])
SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
# By the name of a variant, its model_type and its config.
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {"rope_parameters": _LLAMA3, "head_dim": 16, "max_position_embeddings": 16384},
    ),
    "llama_biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 8}
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 3, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_mixed": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}
FAMILIES = [name for name in VARIANTS if name != "mixtral"]


def tiny_model(variant, seed=0, **changes):
    """Every weight is random, norms and biases too, so that none can stand in for another."""
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, fields = VARIANTS[variant]
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | fields | changes)))
    model = AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.3, generator=generator)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def folder_logits(folder, **options):
    """Also checks that transformers found every weight, and no other."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return logits(model)


def folder_weights(folder):
    """As the safetensors library reads them."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def edit_config(folder, *absent, **changes):
    file = Path(folder) / "config.json"
    fields = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: own for key, own in fields.items() if key not in absent}))


def pretrained_folder():
    """SmolLM2-135M, from the cache of huggingface_hub, which downloads it once."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=patterns))
