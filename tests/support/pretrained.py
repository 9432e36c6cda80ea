"""Small transformers models, and ways to shard them."""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

from dist_ckpt.memory import same_bits

SMOL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = torch.arange(3, 27).reshape(2, 12)
SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
# More than ten experts, so that their numbers do not sort as text does.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 11},
}

transformers.logging.disable_progress_bar()


def tiny(family, seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # So that no two norms are alike.
        parameter.data += torch.randn_like(parameter) / 10
    return model.eval()


def on_meta(folder, kind=AutoModelForCausalLM, dtype=torch.float32, **settings):
    config = AutoConfig.from_pretrained(folder, **settings)
    with torch.device("meta"):
        return kind.from_config(config, dtype=dtype).eval()


def shard(model, layout="fsdp"):
    size, layers = dist.get_world_size(), model.base_model.layers
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    tp = 2 if "tp" in layout else 1
    mesh = init_device_mesh("cpu", (size // tp, tp), mesh_dim_names=("dp", "tp"))
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    for layer in layers if tp > 1 else ():
        parallelize_module(layer, mesh["tp"], plan | {"self_attn.o_proj": RowwiseParallel()})
    for part in (*layers, model) if "fsdp" in layout else ():
        fully_shard(part, mesh=mesh["dp"])
    return model


def gathered(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: gathered(tensor) for name, tensor in model.state_dict().items()}


def differing(tensors, others):
    return sorted(tensors.keys() ^ others.keys()) or [
        name for name in tensors if not same_bits(tensors[name], others[name])
    ]


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def opened(folder, kind=AutoModelForCausalLM, **options):
    """By stock transformers, which must find every weight and nothing else."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
