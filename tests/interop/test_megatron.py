"""The real megatron-core reads what we write, and we read what it writes.

Functions that take `rank` run in the ranks, and only they import Megatron.
"""

import argparse
import collections
import copy
import datetime
import importlib.util
import io
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

import dist_ckpt
from dist_ckpt import ShardedTensor, StrictHandling
from tests.support.megatron_ranks import MegatronRanks, blank, exact, raw_bytes, values

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("megatron") is None or not hasattr(torch.jit, "script"),
    reason="megatron-core is not installed, or cannot be imported with this torch",
)

WORLD = 4
OURS, MEGATRON = "dist_ckpt", "megatron"
BOTH = [OURS, MEGATRON]


@pytest.fixture(scope="module")
def _worlds():
    worlds = []
    yield worlds
    for world in worlds:
        world.close()


@pytest.fixture
def world(_worlds):
    if _worlds and not _worlds[0].usable:
        _worlds.pop().close()
    if not _worlds:
        _worlds.append(MegatronRanks(WORLD))
    return _worlds[0]


def library(name):
    if name == OURS:
        return dist_ckpt.dist_checkpointing
    from megatron.core import dist_checkpointing

    return dist_checkpointing


def save(writer, state, path, **options):
    if writer == MEGATRON:
        path.mkdir(exist_ok=True)
    library(writer).save(state, str(path), **options)


def load(reader, state, path, **options):
    return library(reader).load(state, str(path), **options)


def outcome(function, *args, **kwargs):
    try:
        return "returned", exact(function(*args, **kwargs))
    except (Exception, CheckpointException) as error:
        return "raised", type(error).__name__


def split(name, key, shape, axis, rank, *, dtype=torch.float32, step=0, empty=False):
    """The rank's quarter of a global tensor, as a leaf of the named library."""
    whole = blank(shape, dtype) if empty else values(key, shape, dtype, step)
    data = whole.chunk(WORLD, axis)[rank].clone()
    return library(name).ShardedTensor.from_rank_offsets(key, data, (axis, rank, WORLD))


def megatron_reads_whole(rank, path):
    return exact(library(MEGATRON).load_plain_tensors(str(path)))


# A GPT model

GPT_SHAPES = {
    "embedding.word_embeddings.weight": (64, 16),
    "embedding.position_embeddings.weight": (8, 16),
    "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (4, 16),
    "decoder.layers.self_attention.linear_qkv.weight": (4, 48, 16),
    "decoder.layers.self_attention.linear_proj.weight": (4, 16, 16),
    "decoder.layers.mlp.linear_fc1.layer_norm_weight": (4, 16),
    "decoder.layers.mlp.linear_fc1.weight": (4, 48, 16),
    "decoder.layers.mlp.linear_fc2.weight": (4, 16, 24),
    "decoder.final_layernorm.weight": (16,),
    "output_layer.weight": (64, 16),
}


def gpt(tp, pp):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.model_parallel_is_initialized() or (tp, pp) != (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    ):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tp, pp, create_gloo_process_groups=False)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=64,
        max_sequence_length=8,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).bfloat16()


@torch.no_grad()
def fill(state):
    """Give every leaf its part of the global tensor, by Megatron's own geometry."""
    from megatron.core.dist_checkpointing import dict_utils, mapping

    for leaf in dict_utils.nested_values(state):
        if isinstance(leaf, mapping.ShardedTensorFactory):
            fill(leaf.build())
        elif isinstance(leaf, mapping.ShardedTensor):
            leaf.data.copy_(values(leaf.key, leaf.global_shape, leaf.dtype)[leaf.global_slice()])


def parameters(model):
    return exact(dict(model.named_parameters()))


def save_gpt(rank, writer, path):
    model = gpt(tp=2, pp=2)
    state = model.sharded_state_dict()
    kinds = {(type(leaf).__module__, type(leaf).__name__) for leaf in state.values()}
    fill(state)
    save(writer, state, path)
    return kinds


def load_gpt(rank, reader, path, layout, strict):
    wanted, model = gpt(*layout), gpt(*layout)
    fill(wanted.sharded_state_dict())
    loaded = load(reader, model.sharded_state_dict(), path, strict=strict)
    filled_in_place = parameters(model)
    fresh = gpt(*layout)
    fresh.load_state_dict(loaded)
    assert parameters(fresh) == parameters(wanted)
    return {name for name, bits in parameters(wanted).items() if filled_in_place[name] != bits}


@pytest.fixture
def gpt_saved_by(world, tmp_path_factory):
    def saved(writer):
        path = tmp_path_factory.getbasetemp() / f"gpt_by_{writer}"
        if not (path / "metadata.json").exists():
            for kinds in world.run(save_gpt, writer, path):
                assert ("megatron.core.dist_checkpointing.mapping", "ShardedTensorFactory") in kinds
        return path

    return saved


@pytest.mark.parametrize("writer", BOTH)
def test_a_gpt_model_is_stored_as_its_global_tensors(gpt_saved_by, writer):
    expected = {key: values(key, shape, torch.bfloat16) for key, shape in GPT_SHAPES.items()}
    assert exact(dist_ckpt.load_plain_tensors(gpt_saved_by(writer))) == exact(expected)


@pytest.mark.parametrize("strict", ["assume_ok_unexpected", "raise_all"])
@pytest.mark.parametrize(("writer", "reader"), [(OURS, OURS), (OURS, MEGATRON), (MEGATRON, OURS)])
@pytest.mark.parametrize("layout", [(4, 1), (1, 2)], ids=["tp4", "pp2-dp2"])
def test_a_gpt_model_loads_under_another_layout(
    world, gpt_saved_by, layout, writer, reader, strict
):
    not_filled_in_place = world.run(load_gpt, reader, gpt_saved_by(writer), layout, strict)
    if reader == OURS:
        assert not_filled_in_place == [set()] * WORLD


def describe_stored(rank, reader, path):
    if reader == MEGATRON:
        from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
    else:
        from dist_ckpt import load_sharded_metadata
    return {
        name: (leaf.key, tuple(leaf.global_shape), leaf.global_offset, getattr(leaf, "dtype", None))
        for name, leaf in load_sharded_metadata(str(path)).items()
    }


def test_both_libraries_list_the_same_contents_whoever_wrote_them(world, gpt_saved_by):
    first, *others = (
        world.run(describe_stored, reader, gpt_saved_by(writer))[0]
        for writer in BOTH
        for reader in BOTH
    )
    assert {*GPT_SHAPES, "decoder.layers.mlp.linear_fc1._extra_state/shard_3_4"} <= first.keys()
    assert others == [first] * 3


def adam_state(name, model):
    """The model and its Adam moments, sharded by the named library's helpers."""
    if name == MEGATRON:
        from megatron.core.dist_checkpointing import optimizer as helpers
    else:
        helpers = dist_ckpt
    adam = torch.optim.Adam(model.parameters(), lr=0.25)
    for parameter in model.parameters():
        adam.state[parameter] = {"step": 1, "exp_avg": blank(parameter.shape)}
    state, sharded = adam.state_dict(), model.sharded_state_dict()
    by_number = helpers.get_param_id_to_sharded_param_map(sharded, model.parameters())
    helpers.optim_state_to_sharding_state(state, by_number, exclude_keys=("step",))
    return state, {
        number: {"exp_avg": s["exp_avg"]} for number, s in enumerate(adam.state.values())
    }


def exchange_adam_state(rank, writer, reader, path):
    state, _ = adam_state(writer, gpt(tp=2, pp=2))
    fill(state)
    save(writer, state, path)
    model = gpt(tp=4, pp=1)
    wanted, moments = adam_state(MEGATRON, model)
    fill(wanted)
    loaded = load(reader, adam_state(reader, model)[0], path, strict="raise_all")
    assert exact(loaded["state"]) == exact(moments)
    [group] = loaded["param_groups"]
    assert (group["lr"], group["params"]) == (0.25, list(range(len(moments))))


@pytest.mark.parametrize(("writer", "reader"), [(OURS, MEGATRON), (MEGATRON, OURS)])
def test_our_optimizer_helpers_shard_megatrons_leaves_as_its_own_do(world, path, writer, reader):
    world.run(exchange_adam_state, writer, reader, path)
    keys = {f"optimizer.state.exp_avg.{key}": shape for key, shape in GPT_SHAPES.items()}
    expected = {key: values(key, shape) for key, shape in keys.items()}
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(expected)


def renamed_keys(rank, name):
    if name == MEGATRON:
        from megatron.core.dist_checkpointing import utils as helpers
    else:
        helpers = dist_ckpt
    state = gpt(tp=4, pp=1).sharded_state_dict()
    helpers.add_prefix_for_sharding(state, "a.")
    helpers.replace_prefix_for_sharding(state, "a.", "b.")
    helpers.apply_prefix_mapping(state, {"b.decoder.layers.": "block.", "b.decoder.": "rest."})
    return {place: leaf.key for place, leaf in state.items()}


def test_our_prefix_helpers_rename_megatrons_leaves_as_its_own_do(world):
    ours = world.run(renamed_keys, OURS)
    assert ours == world.run(renamed_keys, MEGATRON)
    assert set(ours[0].values()) >= {
        "block.mlp.linear_fc1.weight",
        "block.mlp.linear_fc1._extra_state",
        "rest.final_layernorm.weight",
        "b.output_layer.weight",
    }


# Everything else that a state dict holds

DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.bool]
CONTENT = {"sharding": "by_layer", "versions": [1, 2]}


def common_state():
    from megatron.core.enums import ModelType

    return {
        "args": argparse.Namespace(
            dtype=torch.bfloat16, kind=ModelType.encoder_or_decoder, data=[0.5, "é"], load=None
        ),
        "iteration": 2**40,
        "schedule": {3: (0.9, 0.95), "empty": {}, "none": [], "path": Path("data/text")},
        "scale": values("scale", (2, 3), torch.bfloat16),
        "count": torch.tensor(7),
        "seeds": np.arange(5, dtype=np.uint32),
        "buffer": b"\x00\xff",
    }


def rng_state(rank):
    return [{"numpy": np.arange(3.0) + rank, "torch": values(f"rng{rank}", (9,), torch.uint8)}]


def training_state(name, rank, axis, *, empty):
    api = library(name)

    def cut(key, dtype=torch.float32):
        return split(name, key, (8, 12), axis, rank, dtype=dtype, empty=empty)

    def held(key, data, shape=(), offset=(), replica_id=rank):
        return api.ShardedObject(
            key, None if empty else data, shape or (1,), offset or (0,), replica_id
        )

    scalar = blank(()) if empty else values("scalar", ())
    return {
        "dtypes": {str(dtype): cut(str(dtype), dtype) for dtype in DTYPES},
        "groups": [{"w": cut(f"group{n}"), "lr": 0.5**n} for n in range(2)],
        "layers": [cut("first"), cut("second")],
        "scalar": api.ShardedTensor.from_rank_offsets("scalar", scalar, replica_id=rank),
        "rng": held("rng", rng_state(rank), (2, 2), divmod(rank, 2), 0),
        "extra": {
            "none": held("none", None),
            "list": held("list", [1]),
            "stream": held("stream", io.BytesIO(b"\x80\x04")),
            "no_bytes": held("no_bytes", torch.empty(0, dtype=torch.uint8)),
        },
        "local": api.LocalNonpersistentObject(f"rank {rank}, axis {axis}"),
    }


def unwrapped(state):
    if isinstance(state, dict):
        return {key: unwrapped(value) for key, value in state.items()}
    if isinstance(state, list):
        return [unwrapped(value) for value in state]
    return state.unwrap() if hasattr(state, "unwrap") else getattr(state, "data", state)


def exchange_training_state(rank, writer, reader, path):
    state = training_state(writer, rank, 0, empty=False) | common_state()
    save(writer, state, path, content_metadata=CONTENT)
    loaded = load(reader, training_state(reader, rank, 1, empty=True), path, strict="raise_all")
    wanted = unwrapped(training_state(OURS, rank, 1, empty=False))
    common = common_state() | {"content_metadata": CONTENT}
    assert exact(loaded) == exact(wanted | common)
    assert library(reader).load_content_metadata(str(path)) == CONTENT
    common["groups"] = [{"lr": 1.0}, {"lr": 0.5}]
    assert exact(library(reader).load_common_state_dict(str(path))) == exact(common)


@pytest.mark.parametrize(("writer", "reader"), [(OURS, MEGATRON), (MEGATRON, OURS)])
def test_tensors_objects_and_common_state_cross_over_exactly(world, path, writer, reader):
    world.run(exchange_training_state, writer, reader, path)


def exchange_list(rank, writer, reader, path, kind):
    def state(name):
        a, b = (split(name, key, (4,), 0, rank) for key in "ab")
        lists = {
            "dict of shards only": [{"w": a}, {"w": b, "lr": 0.5}],
            "dict of plain values only": [{"w": a}, {"lr": 0.5}],
            "shard beside plain value": [a, 3],
        }
        return {"list": lists[kind]}

    save(writer, state(writer), path)
    return outcome(load, reader, state(reader), path) == ("returned", exact(unwrapped(state(OURS))))


@pytest.mark.parametrize(
    ("kind", "megatron_reads_ours"),
    [
        ("dict of shards only", True),
        ("dict of plain values only", False),
        ("shard beside plain value", False),
    ],
)
def test_we_restore_mixed_lists_that_megatron_itself_cannot(
    world, tmp_path, kind, megatron_reads_ours
):
    restored = {
        (writer, reader): all(world.run(exchange_list, writer, reader, tmp_path / writer, kind))
        for writer in BOTH
        for reader in BOTH
    }
    assert restored == {
        (OURS, OURS): True,
        (MEGATRON, OURS): True,
        (OURS, MEGATRON): megatron_reads_ours,
        (MEGATRON, MEGATRON): False,
    }


def save_flattened(rank, path):
    part, half = divmod(rank, 2)
    cell = values("moment", (2, 6, 10))[:, :, 5 * part : 5 * part + 5]
    span = [slice(0, 13), slice(13, 30)][half]  # The cut falls inside a row.
    leaves = [
        ShardedTensor.from_rank_offsets_flat(
            "moment",
            cell[layer].flatten()[span],
            (6, 5),
            (0, layer, 2),
            (2, part, 2),
            flattened_range=span,
            prepend_axis_num=1,
        )
        for layer in range(2)
    ]
    dist_ckpt.save({"leaves": leaves}, path)


def test_megatron_reads_our_flattened_ranges_as_plain_tensors(world, path):
    world.run(save_flattened, path)
    expected = exact({"moment": values("moment", (2, 6, 10))})
    assert world.run(megatron_reads_whole, path) == [expected] * WORLD


def exchange_replica(rank, path):
    whole = values("shared", (250, 256))
    leaf = library(MEGATRON).ShardedTensor.from_rank_offsets(
        "shared", whole, replica_id=(0, 0, rank)
    )
    dist_ckpt.save({"w": leaf}, path)
    request = {"w": split(MEGATRON, "shared", (250, 256), 1, rank, empty=True)}
    assert exact(load(MEGATRON, request, path)) == exact({"w": whole.chunk(WORLD, 1)[rank]})


def test_megatron_reads_a_replica_that_we_cut_among_its_holders(world, path):
    world.run(exchange_replica, path)
    writers = {file.name.split("_")[2] for file in path.rglob("*.distcp")}
    assert writers == {"0", "1", "2", "3"}


def exchange_uneven(rank, writer, reader, path):
    def leaves(name, bounds, source):
        start, stop = bounds[rank : rank + 2]
        data = source[start:stop].clone()
        cls = library(name).ShardedTensor
        return {"w": cls("w", data, data.dtype, data.shape, (11,), (start,), None)}

    whole, bounds = values("w", (11,)), (0, 1, 6, 8, 11)
    save(writer, leaves(writer, (0, 4, 9, 11, 11), whole), path)
    loaded = load(reader, leaves(reader, bounds, blank((11,))), path)
    assert exact(loaded) == exact({"w": whole[bounds[rank] : bounds[rank + 1]]})


@pytest.mark.parametrize(("writer", "reader"), [(OURS, MEGATRON), (MEGATRON, OURS)])
def test_uneven_and_empty_shards_cross_over(world, path, writer, reader):
    world.run(exchange_uneven, writer, reader, path)


def exchange_no_elements(rank, writer, reader, path):
    def state(name):
        data = torch.empty(0, 3, dtype=torch.bfloat16)
        cls = library(name).ShardedTensor
        return {
            "none": cls("none", data, data.dtype, (0, 3), (0, 3), (0, 0), None, rank),
            "w": split(name, "w", (4,), 0, rank),
        }

    save(writer, state(writer), path)
    assert exact(load(reader, state(reader), path)) == exact(unwrapped(state(OURS)))


@pytest.mark.parametrize(("writer", "reader"), [(OURS, MEGATRON), (MEGATRON, OURS)])
def test_a_tensor_without_elements_crosses_over(world, path, writer, reader):
    world.run(exchange_no_elements, writer, reader, path)


def load_common(rank, path):
    return outcome(library(MEGATRON).load_common_state_dict, str(path))


@pytest.mark.parametrize(
    "value",
    [
        np.arange(3.0),
        np.float32(1.5),
        datetime.timedelta(seconds=3),
        collections.defaultdict(list, a=[1]),
        collections.deque([1]),
        frozenset({1}),
        range(3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_common_values_outside_megatrons_allow_list_load_only_here(world, path, value):
    dist_ckpt.save({"value": value}, path)
    assert exact(dist_ckpt.load({}, path)) == exact({"value": value})
    assert world.run(load_common, path) == [("raised", "UnpicklingError")] * WORLD


def test_megatron_reads_an_fp8_tensor_in_our_common_state(world, path):
    state = {"scale": values("scale", (5,), torch.float8_e4m3fn)}
    dist_ckpt.save(state, path)
    assert world.run(load_common, path) == [("returned", exact(state))] * WORLD


def exchange_object(rank, path, value):
    dist_ckpt.save({"value": dist_ckpt.ShardedObject("value", value, (1,), (0,), rank)}, path)
    request = {"value": library(MEGATRON).ShardedObject("value", None, (1,), (0,), rank)}
    assert exact(load(MEGATRON, request, path)) == exact({"value": value})


def test_megatron_reads_such_values_from_a_sharded_object(world, path):
    value = [np.arange(3.0), np.float32(1.5), datetime.timedelta(seconds=3), frozenset({1})]
    world.run(exchange_object, path, value)


# Strictness


def save_for_strict(rank, path):
    state = {key: split(OURS, key, (8,), 0, rank) for key in ("kept", "spare")}
    state |= {key: dist_ckpt.ShardedObject(key, rank, (WORLD,), (rank,)) for key in ("o", "o2")}
    dist_ckpt.save(state | {"step": 3}, path)


class Records(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.text = ""

    def emit(self, record):
        self.text += record.getMessage()


def load_strictly(rank, reader, path, mode, missing, unexpected):
    from megatron.core.dist_checkpointing.validation import StrictHandling as Theirs

    tensors = ["kept", *["spare"] * (not missing), *["novel"] * unexpected]
    objects = ["o", *["o2"] * (not missing), *["novel_object"] * unexpected]
    state = {key: split(MEGATRON, key, (8,), 0, rank, empty=True) for key in tensors}
    state |= {k: library(MEGATRON).ShardedObject(k, "old", (WORLD,), (rank,)) for k in objects}
    logging.getLogger().addHandler(records := Records())
    try:
        result = load(reader, state, path, strict=mode if reader == OURS else Theirs(mode))
    except (Exception, CheckpointException):
        return "raised"
    finally:
        logging.getLogger().removeHandler(records)
    logged = {key for key in ("spare", "o2", "novel", "novel_object") if key in records.text}
    state, *keys = result if isinstance(result, tuple) else (result,)
    return exact(state), keys, logged if rank == 0 else None


@pytest.mark.parametrize("mode", [mode.value for mode in StrictHandling])
def test_every_strict_mode_gives_megatrons_result(world, path, mode):
    world.run(save_for_strict, path)
    for missing, unexpected in [(False, False), (True, False), (False, True), (True, True)]:
        ours, theirs = (
            world.run(load_strictly, reader, path, mode, missing, unexpected) for reader in BOTH
        )
        assert ours == theirs, (missing, unexpected)
        if not missing and not unexpected:
            assert ours[1][0]["kept"] == exact(values("kept", (8,))[2:4])


def load_with_megatrons_enum(rank, path):
    from megatron.core.dist_checkpointing.validation import StrictHandling as Theirs

    assert {m.name: m.value for m in Theirs} == {m.name: m.value for m in StrictHandling}
    return outcome(dist_ckpt.load, {}, path, strict=Theirs.RETURN_ALL)


def test_strict_accepts_megatrons_own_enum(world, path):
    world.run(save_for_strict, path)
    expected = "returned", exact(({"step": 3}, {"kept", "spare", "o", "o2"}, set()))
    assert world.run(load_with_megatrons_enum, path) == [expected] * WORLD


# One library writes over the other


def save_step(rank, writer, path, step):
    state = {
        "w": split(writer, "w", (8, 4), 0, rank, step=step),
        "moment": split(writer, f"optimizer.m{step}", (8,), 0, rank, step=step),
        "rng": library(writer).ShardedObject("rng", (step, rank), (WORLD,), (rank,)),
    }
    save(writer, state | {"step": step, f"only_in_{step}": True}, path)


def check_step(rank, reader, path, step, with_optimizer=True):
    def state(name, empty):
        leaves = {"w": split(name, "w", (8, 4), 1, rank, step=step, empty=empty)}
        if with_optimizer:
            leaves["m"] = split(name, f"optimizer.m{step}", (8,), 0, rank, step=step, empty=empty)
        data = None if empty else (step, rank)
        return leaves | {"rng": library(name).ShardedObject("rng", data, (WORLD,), (rank,))}

    loaded = load(reader, state(reader, True), path, strict="raise_all")
    wanted = unwrapped(state(OURS, False)) | {"step": step, f"only_in_{step}": True}
    assert exact(loaded) == exact(wanted)


def test_after_megatron_overwrites_our_checkpoint_we_read_its_state(world, path):
    world.run(save_step, OURS, path, 1)
    world.run(save_step, MEGATRON, path, 2)
    for reader in BOTH:
        world.run(check_step, reader, path, 2)


def test_overwriting_megatrons_checkpoint_deletes_its_data_files_and_no_others(world, path):
    world.run(save_step, OURS, path, 1)
    world.run(save_step, MEGATRON, path, 2)
    assert list(path.glob("*.distcp"))
    for name in ("notes.txt", "__9_9.distcp"):
        (path / name).write_text(name)
    world.run(save_step, OURS, path, 3)
    for reader in BOTH:
        world.run(check_step, reader, path, 3)
    assert {file.name: file.read_text() for file in path.glob("[n_]*.*")} == {
        name: name for name in ("notes.txt", "__9_9.distcp")
    }
    assert sum(entry.is_dir() for entry in path.iterdir()) == 1


@pytest.mark.parametrize("writer", BOTH)
def test_megatron_reads_what_remains_after_we_remove_keys(world, path, writer):
    world.run(save_step, writer, path, 1)
    dist_ckpt.remove_sharded_tensors(path, "optimizer.")
    for reader in BOTH:
        world.run(check_step, reader, path, 1, with_optimizer=False)
    assert not list(path.glob("*.distcp"))


# Differences


def test_only_megatrons_load_plain_tensors_includes_the_common_state(world, path):
    world.run(save_step, MEGATRON, path, 1)
    ours = exact(dist_ckpt.load_plain_tensors(path))
    assert ours.keys() == {"w", "optimizer.m1"}
    theirs = world.run(megatron_reads_whole, path)[0]
    assert theirs == ours | exact({"step": 1, "only_in_1": True})


def load_through_copying_factory(rank, reader, path):
    from megatron.core.dist_checkpointing import mapping

    def build(key, data, replica_id, flattened_range):
        return [mapping.ShardedTensor.from_rank_offsets(key, data.clone(), (0, rank, WORLD))]

    data, wanted = blank((2, 4)), values("w", (8, 4), step=1).chunk(WORLD)[rank]
    loaded = load(reader, {"w": mapping.ShardedTensorFactory("w", data, build, torch.cat)}, path)
    assert exact(loaded["w"]) == exact(wanted)
    return exact(data) == exact(wanted)


def test_only_we_fill_the_tensor_of_a_factory_that_builds_copies(world, path):
    world.run(save_step, OURS, path, 1)
    assert world.run(load_through_copying_factory, OURS, path) == [True] * WORLD
    assert world.run(load_through_copying_factory, MEGATRON, path) == [False] * WORLD


def keys_after_save(rank, writer, path):
    state = {"w": split(writer, "w", (4,), 0, rank)}
    save(writer, state, path, content_metadata=CONTENT)
    return set(state)


def test_only_megatrons_save_adds_content_metadata_to_its_argument(world, path):
    assert world.run(keys_after_save, OURS, path)[0] == {"w"}
    assert world.run(keys_after_save, MEGATRON, path)[0] == {"w", "content_metadata"}


@pytest.mark.parametrize("writer", BOTH)
def test_only_we_notice_a_flipped_bit(world, path, writer):
    world.run(save_step, writer, path, 1)
    tensor = values("w", (8, 4), step=1)
    payload = raw_bytes(tensor[:2])
    [file] = (file for file in path.rglob("*.distcp") if payload in file.read_bytes())
    tensor.view(torch.uint8)[0, 0] ^= 1
    file.write_bytes(file.read_bytes().replace(payload, raw_bytes(tensor[:2])))
    assert world.run(megatron_reads_whole, path)[0]["w"] == exact(tensor)
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match=file.name):
        dist_ckpt.load_plain_tensors(path)


def load_object_with_slash(rank, path):
    def state():
        return {"o": library(MEGATRON).ShardedObject("a/b", rank, (WORLD,), (rank,))}

    dist_ckpt.save(state(), path)
    modes = ("assume_ok_unexpected", "raise_all")
    return [outcome(load, MEGATRON, state(), path, strict=mode)[0] for mode in modes]


def test_megatron_reads_an_object_with_a_slash_in_its_key_only_if_not_strict(world, path):
    assert world.run(load_object_with_slash, path) == [["returned", "raised"]] * WORLD


def strategy_makers(name):
    if name == OURS:
        return dist_ckpt, dist_ckpt
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.strategies import fully_parallel

    return serialization, fully_parallel


def use_strategies_as_trainers_do(rank, path, inner, outer):
    """Returns how many bytes this rank read."""
    defaults, wrappers = strategy_makers(inner)[0], strategy_makers(outer)[1]
    saver = copy.copy(defaults.get_default_save_sharded_strategy("torch_dist", 1))
    saver.use_cached_ckpt_structure, saver.thread_count, saver.separation_hint = True, 3, "w"
    saver = wrappers.FullyParallelSaveStrategyWrapper(saver, dist.group.WORLD, True)

    def state(tensor):
        return {
            "w": library(MEGATRON).ShardedTensor.from_rank_offsets("w", tensor, replica_id=rank)
        }

    dist_ckpt.save(state(values("w", (2048, 1024))), path, saver, async_strategy="nvrx")
    loader = defaults.get_default_load_sharded_strategy(str(path))
    loader = wrappers.FullyParallelLoadStrategyWrapper(loader, dist.group.WORLD)
    assert list(dist_ckpt.load_tensors_metadata(path, loader)) == ["w"]
    stats = []
    loaded = dist_ckpt.load(state(blank((2048, 1024))), path, loader, on_stats=stats.append)
    assert exact(loaded["w"]) == exact(values("w", (2048, 1024)))
    return stats[0].nbytes


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.parametrize("outer", BOTH)
def test_strategies_and_wrappers_of_either_library_tune_our_calls(world, path, inner, outer):
    read = world.run(use_strategies_as_trainers_do, path, inner, outer)
    assert sum(read) == 2048 * 1024 * 4  # Once, and not by each replica.
    assert len(list(path.glob("save-*/w__*.distcp"))) == WORLD
    assert dist_ckpt.get_default_save_sharded_strategy().separation_hint is None


def walk_nested_state(rank, name):
    from megatron.core.dist_checkpointing import dict_utils, mapping

    helpers, base = (dist_ckpt,) * 2 if name == OURS else (dict_utils, mapping)
    leaf = mapping.ShardedObject("o", 1, (1,), (0,))
    state = {"a": [leaf, 2, {}, [leaf], {"b": leaf, "c": (3,)}], "d": [], "e": {"f": 4}}
    parts = [
        helpers.extract_matching_values(state, lambda x: isinstance(x, base.ShardedBase), as_dicts)
        for as_dicts in (False, True)
    ]
    found = [parts, [*helpers.nested_values(state)], helpers.dict_list_map_outplace(str, state)]
    before = repr([found, state])
    assert helpers.dict_list_map_inplace(type, state) is state
    return before, repr(state)


def test_our_helpers_walk_a_state_as_megatrons_do(world):
    assert world.run(walk_nested_state, OURS) == world.run(walk_nested_state, MEGATRON)


USE_WITHOUT_MEGATRON = """
import sys, warnings
import dist_ckpt

warnings.simplefilter("ignore", dist_ckpt.CheckpointWarning)
source, destination = sys.argv[1:]
[getattr(dist_ckpt, name) for name in dist_ckpt.__all__]
leaves = dist_ckpt.load_sharded_metadata(source)
loaded = dist_ckpt.load(leaves, source)
for name, leaf in leaves.items():
    leaf.data = loaded[name]
dist_ckpt.save(leaves, destination)
dist_ckpt.remove_sharded_tensors(destination, "optimizer.")
print(len(dist_ckpt.load_plain_tensors(destination)))
print([name for name in sys.modules if name.startswith("megatron")])
"""


def test_converting_a_checkpoint_that_names_megatrons_classes_never_imports_it(path):
    source = Path(__file__).parents[1] / "data/foreign/mcore_0_15_torch_dist_flat/checkpoint"
    assert b"megatron.core" in (source / ".metadata").read_bytes()
    command = [sys.executable, "-c", USE_WITHOUT_MEGATRON, source, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.stdout.split() == ["7", "[]"], done.stderr
