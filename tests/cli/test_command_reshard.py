"""dist-ckpt reshard, and its layout files."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, ShardedTensor, tools
from dist_ckpt.testing.samples import same_bits, values
from tests.support.command import (
    MEGATRON,
    assert_holds,
    refused,
    run,
    run_json,
    sample_tensors,
    save_plain,
    save_sample,
)
from tests.support.helpers import count_reads

LAYOUT = """\
# Für den großen Lauf
[parallel]
pp = 2
tp = 4

[axes]
"*.linear_fc2.weight" = { pp = 0, tp = 2 }
"*.layer_norm_weight" = { pp = 0 }
"decoder.layers.*" = { pp = 0, tp = 1 }
"embedding.word_embeddings.weight" = { tp = 0 }
"""


def plan(folder, content):
    (folder / "layout.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return "reshard", MEGATRON, "--layout", folder / "layout.toml", "--dry-run"


@pytest.mark.parametrize("target", ["torch_dist", "zarr"])
@pytest.mark.parametrize("axis", [0, -1, 2])
def test_shards_keep_every_value(path, tmp_path, target, axis):
    options = ["--shards", 3, "--axis", axis, "--to", target, "--memory", "1MB"]
    run("reshard", save_sample(path), tmp_path / "out", *options)
    assert_holds(tmp_path / "out", sample_tensors())
    run("diff", path, tmp_path / "out")


def test_a_future_rank_reads_only_its_own_bytes(path, tmp_path, monkeypatch):
    weight = values("w", (512, 1024))
    save_plain(path, {"w": weight})
    done = tools.reshard(path, tmp_path / "out", shards=4, axis=1)
    assert done.rank_bytes == [weight.nbytes // 4] * 4
    leaf = ShardedTensor.from_rank_offsets("w", torch.empty(512, 256), (1, 2, 4))
    reads = count_reads(monkeypatch)
    dist_ckpt.load({"w": leaf}, tmp_path / "out", validate_access_integrity=False)
    assert same_bits(leaf.data, weight[:, 512:768])
    assert sum(reads) < 1.05 * done.rank_bytes[2]


def test_a_layout_file(path, tmp_path):
    *arguments, dry = plan(tmp_path, LAYOUT)
    planned = run_json(*arguments, path, dry)
    assert not path.exists()
    assert "Every rank reads all of 5 tensors" in planned["notes"][0]
    assert run_json(*arguments, path) == planned | {"path": str(path)}
    tensors = tools.inspect(path).tensors
    assert tensors["decoder.layers.mlp.linear_fc2.weight"].grid == (2, 1, 4)
    assert tensors["decoder.layers.self_attention.linear_qkv.layer_norm_weight"].grid == (2, 1)
    cut = ("decoder.layers", "embedding")
    shares = [t.nbytes // (len(t.chunks) if k.startswith(cut) else 1) for k, t in tensors.items()]
    assert planned["rank_bytes"] == [sum(shares)] * 8
    run("diff", MEGATRON, path)


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3),
)
def test_cuts_are_those_of_torch_chunk(tmp_path_factory, shape, cuts):
    folder = tmp_path_factory.mktemp("cuts")
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    layout = {
        "parallel": {f"p{n}": size for n, (size, _) in enumerate(cuts)},
        "axes": {"w": {f"p{n}": axis % len(shape) for n, (_, axis) in enumerate(cuts)}},
    }
    done = tools.reshard(save_plain(folder / "a", {"w": tensor}), folder / "b", layout=layout)
    parts = []
    for place in itertools.product(*(range(size) for size, _ in cuts)):
        part = tensor
        for index, (size, axis) in zip(place, cuts, strict=True):
            chunks = part.chunk(size, axis % len(shape))
            part = chunks[index] if index < len(chunks) else part[:0]
        parts.append(part)
    assert done.rank_bytes == [part.nbytes for part in parts]
    out = dist_ckpt.open_checkpoint(folder / "b")
    stored = [out.read_tensor("w", box).tolist() for box in out.chunks("w")]
    assert sorted(stored) == sorted(part.tolist() for part in parts if part.numel())


@pytest.mark.parametrize(
    "content",
    [
        LAYOUT.encode("utf-8-sig"),
        LAYOUT.encode("utf-16"),
        LAYOUT.encode("cp1252"),
        LAYOUT.replace("\n", "\r\n"),
        LAYOUT.replace("\n", "\r"),
        LAYOUT.replace(" = ", "\xa0=\t"),
        LAYOUT.upper(),
        LAYOUT.replace("= 4", '= "4"').replace("= 2 }", "= -1 }"),
        LAYOUT.replace('"embedding.word_embeddings.weight"', "embedding.word_embeddings.weight"),
    ],
    ids=["bom", "utf16", "cp1252", "crlf", "cr", "spaces", "upper", "numbers", "unquoted"],
)
def test_layouts_as_people_type_them(tmp_path, content):
    assert run_json(*plan(tmp_path, content)) == run_json(*plan(tmp_path, LAYOUT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[axes]", "[axis]", "'axis' is neither"),
        ("[parallel]\n", "", "'pp' is neither"),
        ("tp = 4", "tp = 0", "tp must be a positive whole number"),
        ("tp = 4", "tp = 2.5", "not 2.5"),
        ("tp = 4", "tp = true", "not True"),
        ("tp = 4", "tp = 4\nTP = 2", "twice"),
        ("tp = 4", "tp = 99999999999", "ranks"),
        ("tp = 4", "tp: 4", "line 4"),
        ("{ tp = 0 }", "{ dp = 0 }", "uses 'dp', but [parallel] has pp, tp"),
        ("{ tp = 0 }", "0", "which size cuts which axis"),
        ("{ tp = 0 }", "{ tp = 2 }", "shape is [32, 8]"),
        ("linear_fc2", "linear_fc3", "the nearest are decoder.layers.mlp.linear_fc"),
        ('"*.layer_norm_weight"', '"decoder.*"', "has no effect"),
        ('"*.layer_norm_weight"', "\u201cx\u201d", "straight quotes"),
        (LAYOUT, "", "it needs sizes"),
        (LAYOUT, "a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_mistyped_layouts(tmp_path, old, new, message):
    line = refused(*plan(tmp_path, LAYOUT.replace(old, new)))
    assert "layout.toml" in line
    assert message in line


def test_mutated_layouts_give_a_plan_or_a_clear_error(tmp_path):
    @settings(max_examples=60)
    @given(
        st.integers(0, len(LAYOUT)), st.integers(0, 3), st.text('09-.*"={}[],\ne\xff', max_size=4)
    )
    def check(start, length, text):
        file = plan(tmp_path, LAYOUT[:start] + text + LAYOUT[start + length :])[3]
        try:
            done = tools.reshard(MEGATRON, layout=file, dry_run=True)
        except CheckpointLayoutError as error:
            assert "layout.toml" in str(error)
        else:
            assert len(done.rank_bytes) == torch.Size(done.sizes.values()).numel()

    check()


def test_bad_arguments(path):
    assert "either --shards" in refused("reshard", MEGATRON, path)
    assert "either --shards" in refused("reshard", MEGATRON, path, "--shards=2", "--layout=x")
    assert "--dry-run" in refused("reshard", MEGATRON, "--shards=2")
    assert "positive" in refused("reshard", MEGATRON, path, "--shards=0")
    assert "has an axis 5" in refused("reshard", MEGATRON, path, "--shards=2", "--axis=5")
    assert "no layout file" in refused("reshard", MEGATRON, path, "--layout", path)
    assert "is the source" in refused(
        "reshard", save_sample(path), path, "--shards=2", "--overwrite"
    )
    assert "--overwrite" in refused("reshard", MEGATRON, path, "--shards=2", "--dry-run")
