"""Megatron's own trainer on a small GPT. Functions that take `rank` run in the ranks."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support import megatron_cpu
from tests.support.megatron_ranks import MegatronRanks, exact

RELEASES = Path(os.environ.get("MEGATRON_RELEASES", Path(sys.prefix) / "megatron"))
GPT = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48 --swiglu
    --normalization RMSNorm --disable-bias-linear --seq-length 8 --max-position-embeddings 8
    --tokenizer-type NullTokenizer --vocab-size 100 --micro-batch-size 1 --global-batch-size 4
    --train-iters 10 --lr 0.01 --lr-decay-style linear --bf16 --use-distributed-optimizer
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --mock-data
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
    --no-rope-fusion --eval-iters 0 --eval-interval 100 --save-interval 100
"""


def _start(rank, folder, installed):
    sys.path.insert(0, str(folder))
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(dist.get_world_size())}
    megatron_cpu.pretend_cuda()
    megatron_cpu.use_cpu_optimizer()
    assert sys.modules["megatron.core"].__file__.startswith(str(folder))
    if installed:
        import dist_ckpt.megatron

        dist_ckpt.megatron.install()


def release_folder(release):
    if not (RELEASES / release).is_dir():
        pytest.skip(f"megatron-core {release} is not in {RELEASES}; `make test-all` installs it")
    return RELEASES / release


class Worlds:
    """For one release at a time, a world with stock Megatron and one behind `install()`."""

    def __init__(self, size=2):
        self._size, self._running = size, {}

    def __call__(self, release, installed):
        for key, world in list(self._running.items()):
            if key[0] != release or not world.usable:
                self._running.pop(key).close()
        if (release, installed) not in self._running:
            arguments = (_start, release_folder(release), installed)
            self._running[release, installed] = MegatronRanks(self._size, start=arguments)
        return self._running[release, installed]

    def close(self):
        for world in self._running.values():
            world.close()


def _gpt(pre_process=True, post_process=True, **others):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.training import arguments, get_args

    args = get_args()
    return GPTModel(
        arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(args.num_experts, normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        share_embeddings_and_output_weights=True,
    )


def set_up(flags, context, common=GPT, provider=_gpt):
    """As `pretrain` does. With `--load`, Megatron resumes here."""
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.rerun_state_machine import destroy_rerun_state_machine
    from megatron.training import arguments, async_utils, global_vars, initialize, training

    global_vars.unset_global_variables()
    destroy_rerun_state_machine()
    parallel_state.destroy_model_parallel()
    async_utils._async_calls_queue = None
    initialize._compile_dependencies = lambda: None  # The data sets' helpers, and CUDA kernels.
    sys.argv = ["pretrain_gpt.py", *common.split(), *flags.split()]
    arguments.parse_and_validate_args()
    initialize.initialize_megatron(allow_no_cuda=True)
    return training.setup_model_and_optimizer(
        model_provider_func=provider,
        model_type=ModelType.encoder_or_decoder,
        checkpointing_context=context,
    )


def _step(model, optimizer, scheduler, iteration):
    """With gradients that depend only on the name, so that replicas and tied weights agree."""
    for name, parameter in model[0].named_parameters():
        seed = iteration + (0 if "word_embeddings" in name or "output_layer" in name else len(name))
        generator = torch.Generator().manual_seed(seed)
        parameter.main_grad.copy_(torch.randn(parameter.shape, generator=generator))
    is_done, *_ = optimizer.step()
    assert is_done
    scheduler.step(increment=4)
    torch.rand(1)


def _snapshot(model, optimizer, scheduler, iteration):
    groups = [
        (group.get("step"), group["lr"], [[own, inner.state[own]] for own in group["params"]])
        for inner in (chained.optimizer for chained in optimizer.chained_optimizers)
        for group in inner.param_groups
        if group["params"]
    ]
    state = {"model": dict(model[0].named_parameters()), "optimizer": groups}
    return exact(state | {"scheduler": scheduler.state_dict(), "iteration": iteration})


def train(rank, folder, flags, sharding=None):
    """Saves after each of two steps. Returns the state, and the random state, at the second.

    `sharding` is a format of the optimizer that no flag selects any more.
    """
    from megatron.training import async_utils, checkpointing, training

    context = {}
    parts = set_up(f"--save {folder} {flags}", context)
    describe = checkpointing._build_sharded_state_dict_metadata
    chosen = {"distrib_optim_sharding_type": sharding} if sharding else {}
    for iteration in (1, 2):
        _step(*parts, iteration)
        async_utils.maybe_finalize_async_save(blocking=False)
        with patch.object(
            checkpointing, describe.__name__, lambda *args, **kw: describe(*args, **kw) | chosen
        ):
            checkpointing.save_checkpoint(
                iteration,
                *parts,
                0,
                context,
                preprocess_common_state_dict_fn=training.preprocess_common_state_dict,
            )
    saved = _snapshot(*parts, iteration), exact(torch.get_rng_state())
    _step(*parts, 3)  # It must not reach a save that is under way.
    async_utils.maybe_finalize_async_save(blocking=True, terminate=True)
    return saved


def resume(rank, folder, flags):
    from megatron.training import get_args

    parts = set_up(f"--load {folder} --seed 99 {flags}", {})
    return _snapshot(*parts, get_args().iteration), exact(torch.get_rng_state())
