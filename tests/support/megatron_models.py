"""Megatron's trainer on the models that export and import know. These functions run in ranks."""

import torch
import torch.distributed as dist

from tests.support.megatron_trainer import set_up
from tests.support.models import TOKENS

# Nothing here says anything about the model.
TRAINER = """
    --seq-length 8 --tokenizer-type NullTokenizer --vocab-size 97 --micro-batch-size 1
    --global-batch-size 2 --train-iters 10 --lr 0.05 --lr-decay-style constant
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --mock-data
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
    --no-rope-fusion --eval-iters 0 --eval-interval 100 --save-interval 100
"""
_running = {}


def _gpt(pre_process=True, post_process=True, **others):
    """As Megatron-LM's own builder makes it."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.training import arguments, get_args

    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    if args.num_experts:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization=args.normalization
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=args.qk_layernorm, normalization=args.normalization
        )
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    )


def _model():
    from megatron.core.utils import unwrap_model

    return unwrap_model(_running["parts"][0][0])


@torch.no_grad()
def logits(rank):
    """Of the whole padded vocabulary; None on a first pipeline stage, which feeds the second."""
    from megatron.training import get_args

    model = _model().eval()
    if not model.pre_process:
        hidden = torch.empty(TOKENS.numel(), 1, get_args().hidden_size)
        dist.recv(hidden, 0)
        model.set_input_tensor(hidden)
    output = model(TOKENS, torch.arange(TOKENS.numel())[None], None)
    if model.post_process:
        return output.tolist()  # Megatron changes how tensors are pickled.
    dist.send(output.contiguous(), 1)
    return None


def start(rank, flags):
    """With `--load`, Megatron loads here."""
    _running.clear()
    _running["parts"] = set_up(flags, {}, TRAINER, _gpt)
    return logits(rank)


def step_and_save(rank):
    """Gradients follow from the values, so that replicas and tied weights stay equal."""
    from megatron.training import checkpointing, training

    model, optimizer, scheduler = _running["parts"]
    for parameter in model[0].parameters():
        parameter.main_grad.copy_((parameter.detach().float() * 1000).sin())
    is_done, *_ = optimizer.step()
    assert is_done
    preprocess = training.preprocess_common_state_dict
    checkpointing.save_checkpoint(
        1, model, optimizer, scheduler, 0, {}, preprocess_common_state_dict_fn=preprocess
    )
    return logits(rank)


def save_model_alone(rank, folder, prefix, metadata):
    """Without the trainer's args, as NeMo and Megatron-Bridge save."""
    from megatron.core import dist_checkpointing, parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = _model().sharded_state_dict(prefix, metadata=metadata | {"dp_cp_group": group})
    dist_checkpointing.save({"state_dict": state}, str(folder), content_metadata=metadata)


def load_without_trainer(rank, folder):
    """The tiny Qwen2 at TP 2, from Megatron-Core alone. Not all releases ship the trainer."""
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=8,
        num_query_groups=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        add_bias_linear=False,
        add_qkv_bias=True,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, 256, 64, parallel_output=False, position_embedding_type="rope")
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)), False)
    return model.eval()(TOKENS, torch.arange(TOKENS.numel())[None], None).tolist()
