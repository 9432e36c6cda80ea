"""`dist_ckpt.dcp` in one process: what its states and arguments mean, beside stock DCP."""

import copy
import dataclasses
import inspect
import io
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent import futures
from pathlib import Path
from types import MappingProxyType

import fsspec.config
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import filesystem, staging, state_dict_saver
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import dist_ckpt
import dist_ckpt.dcp as dcp
from dist_ckpt.api.unattended import UnattendedSaves
from dist_ckpt.runtime import runtime
from tests.packaging.test_manual import blocks
from tests.support.async_support import DEADLINE, workers
from tests.support.command import run
from tests.support.dcp_support import (
    EVERY_WAY,
    LIBRARIES,
    QUIET_STOCK,
    Holder,
    before_each_data_file,
    frozen,
    is_ours,
    no_space,
    stock,
)
from tests.support.helpers import data_files, flip, folders

if torch.__version__ < "2.13":
    pytest.skip("the control is the DCP of torch 2.13", allow_module_level=True)

pytestmark = QUIET_STOCK


def sample(n):
    """The same keys for each `n`, with other values. `tests/data/format_1_dcp` holds `n=3`."""

    def tensor(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()).reshape(shape) + n).to(dtype)

    return {
        "model": {
            "w": tensor(3, 4),
            "a.b": tensor(4, 3).T,
            "half": tensor(5, dtype=torch.bfloat16),
        },
        "scalar": tensor(),
        "empty": tensor(0, 3),
        "numbered": {0: {"m": tensor(2)}, 1: {"m": tensor(2) * 2}},
        "tensors": [tensor(1), [tensor(2), n], None if n else "x", {"in": [n] * n}, [n, [n]]],
        "only_tensors": [[tensor(1)], [tensor(2)], n],
        "groups": [{"lr": n / 7, "betas": (0.9, n), "params": ["w"] * n}, n],
        "tuple": (tensor(n), {"k": n}),
        "values": {"none": None if n else 0, "int": n, "bool": bool(n), "float": float(n)},
        "more": {"bytes": b"\xff" * n, "set": {n}, "array": np.arange(n), "nan": n * float("inf")},
        "buffer": io.BytesIO(b"x" * n),
        "object": Holder({"step": n, "rng": tensor(4, dtype=torch.uint8), "deep": {"x": [n]}}),
        "bare": Holder(n),
        "nothing": {},
    }


@pytest.mark.parametrize("name", ["save", "async_save", "load"])
def test_the_signatures_are_dcps(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(dcp, name), getattr(stock, name))
    )
    assert ours == theirs


def test_other_names_are_pytorchs_and_the_worker_needs_no_torch():
    assert dcp.FileSystemWriter is torch_dcp.FileSystemWriter
    assert not hasattr(dcp, "no_such_name")
    code = "import sys, dist_ckpt.dcp.strategy; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@EVERY_WAY
def test_every_kind_of_value_is_loaded_in_place(path, writer, reader):
    LIBRARIES[writer].save(sample(3), checkpoint_id=path)
    state = sample(0)
    places = state["model"], state["model"]["w"], state["tensors"][0], state["object"]
    assert LIBRARIES[reader].load(state, checkpoint_id=path) is None
    assert frozen(state) == frozen(sample(3))
    now = state["model"], state["model"]["w"], state["tensors"][0], state["object"]
    assert all(a is b for a, b in zip(places, now, strict=True))
    assert state["object"].loads == 1
    assert is_ours(path) == (writer == "ours")


@pytest.mark.parametrize("reader", LIBRARIES)
def test_the_frozen_checkpoint_loads(reader):
    path = Path(__file__).parents[1] / "data" / "format_1_dcp"
    LIBRARIES[reader].load(state := sample(0), checkpoint_id=path)
    assert frozen(state) == frozen(sample(3))


def test_the_guides_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/dcp.md", "python")[0], trained(0, 1) | {"step": 10})
    stock.load(state := {"step": 0}, checkpoint_id="ckpt/20")
    assert state == {"step": 10} and is_ours(Path("ckpt/20"))


shapes = st.recursive(
    st.sampled_from(["tensor", "number", "none", "tuple"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b", "0", "c.d", "a.b", ""]), inner, max_size=3)
    ),
    max_leaves=10,
)


def filled(shape, numbers):
    if isinstance(shape, dict):
        return {key: filled(inner, numbers) for key, inner in shape.items()}
    if isinstance(shape, list):
        return [filled(inner, numbers) for inner in shape]
    n = next(numbers)
    kinds = {"tensor": torch.tensor([n]), "number": n, "tuple": (n, [torch.tensor(n)])}
    return kinds.get(shape, None if n > 0 else "unset")


@settings(max_examples=60)
@given(shapes)
def test_any_nesting_has_stock_keys_and_loads_as_with_stock(tmp_path_factory, shape):
    folder = tmp_path_factory.mktemp("nesting")
    saved = {"root": filled(shape, iter(range(1, 99)))}
    try:
        control = stock.save(saved, checkpoint_id=folder / "stock")
    except torch_dcp.CheckpointException:
        with pytest.raises(ValueError, match="Two entries get the key"):
            dcp.save(saved, checkpoint_id=folder / "ours")
        return
    metadata = dcp.save(saved, checkpoint_id=folder / "ours")
    assert metadata.state_dict_metadata == control.state_dict_metadata
    assert metadata.planner_data == control.planner_data

    def loaded(writer, reader):
        state = {"root": filled(shape, iter(range(-99, 0)))}
        try:
            reader.load(state, checkpoint_id=folder / writer)
        except torch_dcp.CheckpointException:
            return None
        return frozen(state)

    assert loaded("ours", dcp) == loaded("stock", dcp) == frozen(saved)
    # Stock cannot load an empty dict within a list, whoever saved it.
    assert loaded("ours", stock) == loaded("stock", stock)


@EVERY_WAY
def test_keys_count_and_not_the_nesting(path, writer, reader):
    saved = {"a": {"b": 1, "t": torch.ones(2)}, "c.d": 2, "l": [torch.ones(1), 5], "step": 7}
    LIBRARIES[writer].save(saved, checkpoint_id=path)
    state = {"a.b": 0, "a.t": torch.zeros(2), "c": {"d": 0}, "l.1": 0, "step": torch.zeros(())}
    LIBRARIES[reader].load(state, checkpoint_id=path)
    expected = {"a.b": 1, "a.t": torch.ones(2), "c": {"d": 2}, "l.1": 5, "step": 7}
    assert frozen(state) == frozen(expected)


def test_a_value_under_an_int_key_goes_back_under_that_key(path):
    stock.save({"state": {0: {"step": 5}}}, checkpoint_id=path)
    dcp.load(state := {"state": {0: {"step": 0}}}, checkpoint_id=path)
    assert state == {"state": {0: {"step": 5}}}


@pytest.mark.parametrize("writer", LIBRARIES)
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"absent": torch.zeros(1)}, "Missing key in checkpoint: 'absent'"),
        ({"values": {"absent": 0}}, "Missing key in checkpoint: 'values.absent'"),
        ({"values": None}, "Missing key in checkpoint: 'values'"),
        ({"only_tensors": []}, "Missing key in checkpoint: 'only_tensors'"),
        ({"scalar": 0.0}, "'scalar' is stored as a tensor"),
        ({"scalar": torch.zeros(2)}, "'scalar' has global shape"),
    ],
)
def test_a_request_that_stock_refuses_is_refused_and_changes_nothing(path, writer, wrong, message):
    LIBRARIES[writer].save(sample(3), checkpoint_id=path)
    state = sample(0) | wrong
    before = frozen(state)
    with pytest.raises(dcp.CheckpointException, match=message) as caught:
        dcp.load(state, checkpoint_id=path)
    assert frozen(state) == before and state["object"].loads == 0
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, dist_ckpt.CheckpointLayoutError)
        assert message in str(error.failures[0][0])
    with pytest.raises(dcp.CheckpointException):
        stock.load(state, checkpoint_id=path)


@EVERY_WAY
def test_a_partial_load_leaves_absent_keys_alone(path, writer, reader):
    LIBRARIES[writer].save(sample(3), checkpoint_id=path)
    state = {"scalar": torch.zeros(()), "new": torch.ones(2), "values": {"int": 0, "new": "kept"}}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    LIBRARIES[reader].load(state, checkpoint_id=path, planner=planner)
    values = {"int": 3, "new": "kept"}
    assert frozen(state) == frozen(
        {"scalar": torch.tensor(3.0), "new": torch.ones(2), "values": values}
    )


def test_meta_tensors_are_replaced_and_other_dtypes_cast(path):
    stock.save({"m": {"a": torch.ones(2), "b": torch.ones(2)}}, checkpoint_id=path)
    state = {"m": {"a": torch.empty(2, device="meta"), "b": torch.zeros(2).double()}}
    dcp.load(state, checkpoint_id=path)
    assert frozen(state) == frozen({"m": {"a": torch.ones(2), "b": torch.ones(2).double()}})


def test_a_lossy_cast_warns_and_tied_tensors_take_only_equal_values(path):
    stock.save({"a": torch.ones(2), "b": torch.zeros(2)}, checkpoint_id=path)
    with pytest.warns(dist_ckpt.CheckpointWarning, match="Precision is lost"):
        dcp.load({"a": torch.zeros(2).half()}, checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match="are one tensor here"):
        dcp.load(dict.fromkeys("ab", torch.zeros(2)), checkpoint_id=path)


def trained(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(steps):
        model(torch.rand(4, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def state_dicts(objects):
    return frozen({key: value.state_dict() for key, value in objects.items()})


@EVERY_WAY
def test_modules_optimizers_and_schedulers_are_stateful(path, writer, reader):
    LIBRARIES[writer].save(saved := trained(0, 3), checkpoint_id=path)
    LIBRARIES[reader].load(state := trained(1, 1), checkpoint_id=path)
    assert state_dicts(state) == state_dicts(saved)


@pytest.mark.parametrize("form", ["objects", "get_state_dict"])
def test_our_own_load_restores_fresh_objects_from_it(path, form):
    saved = state = trained(0, 3)
    if form == "get_state_dict":
        model, optimizer = get_state_dict(saved["model"], saved["optimizer"])
        state = saved | {"model": model, "optimizer": optimizer}
    dcp.save(state | {"step": 3}, checkpoint_id=path)
    assert dist_ckpt.load(fresh := trained(1, 0), path)["step"] == 3
    assert state_dicts(fresh) == state_dicts(saved)


def test_it_loads_what_our_own_save_wrote(path):
    dist_ckpt.save(sample(3), path)
    dcp.load(state := sample(0), checkpoint_id=path)
    assert frozen(state) == frozen(sample(3))

    dist_ckpt.save(saved := trained(0, 3), path)
    state, expected = (
        dict(zip(own, get_state_dict(own["model"], own["optimizer"]), strict=False))
        for own in (trained(1, 0), saved)
    )
    dcp.load(state, checkpoint_id=path)
    assert frozen(state) == frozen(expected)


def test_pytorchs_converter_and_our_command_read_it(tmp_path):
    for name, library in LIBRARIES.items():
        library.save(sample(3), checkpoint_id=tmp_path / name)
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    ours, control = (
        torch.load(tmp_path / f"{n}.pt", weights_only=False) for n in ("ours", "stock")
    )
    assert frozen(ours) == frozen(control)
    run("verify", tmp_path / "ours")


def test_damage_to_a_tensor_or_to_the_values_for_stock_is_found(path):
    dcp.save({"w": torch.ones(999), "name": "a marked value"}, checkpoint_id=path)
    marked = (path / ".metadata").read_bytes().index(b"a marked value")
    for file, position in [(path / ".metadata", marked), (data_files(path)[0], 2000)]:
        flip(file, position)
        with pytest.raises(dist_ckpt.CheckpointCorruptError, match=file.name):
            dcp.load({"w": torch.zeros(999)}, checkpoint_id=path)
        flip(file, position)


def test_the_metadata_is_dcps_and_never_another_saves(path):
    metadata = dcp.save(sample(3), checkpoint_id=path)
    assert isinstance(metadata, dcp.Metadata)
    stored = dcp.FileSystemReader(path).read_metadata()
    assert copy.deepcopy(metadata).storage_data == stored.storage_data
    assert type(metadata) is dcp.Metadata
    unread = dcp.save(sample(3), checkpoint_id=path)
    dcp.save(sample(4), checkpoint_id=path)
    with pytest.raises(dist_ckpt.CheckpointNotFoundError, match="replaced"):
        dataclasses.asdict(unread)


@pytest.mark.parametrize("order", [("ours", "stock", "ours", "ours"), ("stock", "ours", "stock")])
def test_each_overwrites_the_other(path, order):
    for n, name in enumerate(order, 1):
        LIBRARIES[name].save(sample(n), checkpoint_id=path)
        for library in LIBRARIES.values():
            library.load(state := sample(0), checkpoint_id=path)
            assert frozen(state) == frozen(sample(n))
        assert name == "stock" or (len(folders(path)) == 1 and not list(path.glob("*.distcp")))


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_writers_path_threads_and_overwrite_are_honoured(tmp_path, name):
    library, path = LIBRARIES[name], tmp_path / "given"
    writer = dcp.FileSystemWriter(tmp_path / "unused", thread_count=3, overwrite=False)
    saved = {str(n): torch.full((999,), n) for n in range(6)}
    library.save(saved, checkpoint_id=path, storage_writer=writer)
    assert len(list(path.rglob("*.distcp"))) == 3 and is_ours(path) == (name == "ours")
    with pytest.raises(dcp.CheckpointException, match="overwrite"):
        library.save({}, storage_writer=writer)
    future = library.async_save({}, storage_writer=writer)
    assert isinstance(future.exception(DEADLINE), dcp.CheckpointException)
    state = {"5": torch.zeros(999, dtype=torch.int64)}
    with pytest.warns(UserWarning, match="argument order|as a keyword"):
        library.load(state, dcp.FileSystemReader(path))
    assert torch.equal(state["5"], saved["5"]) and not (tmp_path / "unused").exists()


@pytest.mark.parametrize("scheme", ["memory", "s3"])
def test_a_url_is_a_checkpoint_id(path, request, monkeypatch, scheme):
    url = f"memory://{path.parent.name}/checkpoint"
    if scheme == "s3":
        server = request.getfixturevalue("s3")
        monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
        url = server.url()
    dcp.save(sample(1), checkpoint_id=url)
    dcp.async_save(sample(3), checkpoint_id=url).result(DEADLINE)
    for library in LIBRARIES.values():
        library.load(state := sample(0), checkpoint_id=url)
        assert frozen(state) == frozen(sample(3))


@dataclasses.dataclass
class Config:
    size: int


@pytest.mark.parametrize("function", [dcp.save, dcp.async_save])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"config": Config(1)}, "add_safe_globals"),
        ({"nested": {"model": torch.nn.ReLU()}}, "Cannot save 'nested.model'"),
        ({"rng": dist_ckpt.PerRank(1)}, "Cannot save 'rng'"),
        ({"a": {"b": 1}, "a.b": 2}, "Two entries get the key 'a.b'"),
        ({"w": torch.empty(1, device="meta")}, "'w' has no data"),
        ({"w": torch.eye(2).to_sparse()}, "'w' cannot be used"),
        ([], "not a dict"),
    ],
)
def test_a_state_that_cannot_be_saved_raises_at_once(path, function, state, message):
    with pytest.raises(dist_ckpt.CheckpointingException, match=message):
        function(state, checkpoint_id=path)
    assert not path.exists()


@pytest.mark.parametrize("function", [dcp.save, dcp.async_save, dcp.load])
def test_a_location_is_needed(function):
    with pytest.raises(dcp.CheckpointException, match="must be a path, not None"):
        function({"step": 1})


def test_a_class_loads_only_once_it_is_allowed(tmp_path):
    stock.save({"config": Config(1), "step": 1}, checkpoint_id=tmp_path / "stock")
    dcp.load(unaffected := {"step": 0}, checkpoint_id=tmp_path / "stock")
    assert unaffected == {"step": 1}
    with pytest.raises(dcp.CheckpointException, match=r"'config' needs .*Config"):
        dcp.load({"config": None}, checkpoint_id=tmp_path / "stock")
    with torch.serialization.safe_globals([Config]):
        dcp.load(state := {"config": None}, checkpoint_id=tmp_path / "stock")
        future = dcp.async_save(state, checkpoint_id=tmp_path / "ours")
    future.result(DEADLINE)
    stock.load(state := {"config": None}, checkpoint_id=tmp_path / "ours")
    assert state == {"config": Config(1)}


def test_a_mapping_that_cannot_change_is_saved_but_takes_no_values(path):
    dcp.save({"m": MappingProxyType({"step": 1})}, checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match=r"Cannot put 'm\.step'"):
        dcp.load({"m": MappingProxyType({"step": 0})}, checkpoint_id=path)


class DoublingPlanner(torch_dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return super().transform_object(write_item, value * 2)


class DoublingStager(staging.BlockingAsyncStager):
    def stage(self, state_dict):
        return {key: value * 2 for key, value in state_dict.items()}


class RenamingPlanner(torch_dcp.DefaultLoadPlanner):
    def lookup_tensor(self, index):
        return self.state_dict["other"]


def patched_planner():
    planner = dcp.DefaultSavePlanner()
    planner.lookup_object = lambda index: planner.state_dict[index.fqn] * 2
    return planner


def writing(kind=torch_dcp.FileSystemWriter, **options):
    return lambda path: {"storage_writer": kind(path, **options)}


@pytest.mark.parametrize(
    ("function", "arguments", "factor"),
    [
        ("save", lambda _: {"planner": DoublingPlanner()}, 2),
        ("async_save", lambda _: {"planner": DoublingPlanner()}, 2),
        ("save", lambda _: {"planner": patched_planner()}, 2),
        ("save", lambda _: {"planner": dcp.DefaultSavePlanner(flatten_state_dict=False)}, 1),
        ("async_save", lambda _: {"async_stager": DoublingStager()}, 2),
        ("save", lambda _: {"use_collectives": False}, 1),
        ("save", writing(type("Own", (torch_dcp.FileSystemWriter,), {})), 1),
        ("save", writing(single_file_per_rank=False), 1),
        ("save", writing(_extensions=[torch_dcp._extension.ZStandard()]), 1),
        ("save", writing(serialization_format=filesystem.SerializationFormat.SAFETENSORS), 1),
        ("save", writing(torch_dcp.HuggingFaceStorageWriter), None),
    ],
)
def test_what_only_stock_can_do_is_handed_to_it(tmp_path, caplog, function, arguments, factor):
    names = {}
    caplog.set_level("INFO", "dist_ckpt")
    for name, library in LIBRARIES.items():
        path = tmp_path / name
        saved = {"w": torch.ones(2), "v": torch.ones(3)}
        result = getattr(library, function)(saved, checkpoint_id=path, **arguments(path))
        assert isinstance(result if function == "save" else result.result(DEADLINE), dcp.Metadata)
        names[name] = sorted(file.name for file in path.iterdir())
    assert names["ours"] == names["stock"]
    assert f"Stock DCP does this {function}" in caplog.text
    if factor:
        dcp.load(state := {"w": torch.zeros(2)}, checkpoint_id=tmp_path / "ours")
        assert state["w"].tolist() == [factor] * 2


def test_a_custom_load_planner_or_reader_is_handed_to_stock(path):
    future = dcp.async_save({"w": torch.ones(2)}, checkpoint_id=path)
    state = {"w": torch.zeros(2), "other": torch.zeros(2)}
    dcp.load(state, checkpoint_id=path, planner=RenamingPlanner(allow_partial_load=True))
    assert future.done() and (state["w"].sum(), state["other"].sum()) == (0, 2)

    class Redirecting(dcp.FileSystemReader):
        def reset(self, checkpoint_id=None):
            super().reset(path)

    dcp.load(state := {"w": torch.zeros(2)}, checkpoint_id="x", storage_reader=Redirecting("y"))
    assert state["w"].sum() == 2


def test_a_future_ends_by_itself_and_holds_the_values_at_the_call(path):
    state, may_write, ended = sample(3), threading.Event(), threading.Event()
    with before_each_data_file(lambda _: may_write.wait(DEADLINE)):
        future = dcp.async_save(state, checkpoint_id=path)
        future.add_done_callback(lambda _: is_ours(path) and ended.set())
        state["model"]["w"].zero_()
        state["tensors"][4].clear()
        tensor = weakref.ref(state.pop("scalar"))
        assert tensor() is None
        assert isinstance(future, futures.Future) and not future.cancel()
        with pytest.raises(futures.TimeoutError):
            future.result(timeout=0.05)
        may_write.set()
        assert ended.wait(DEADLINE)
    assert "model.w" in future.result().state_dict_metadata
    stock.load(state := sample(0), checkpoint_id=path)
    assert frozen(state) == frozen(sample(3))


def test_a_failure_is_in_the_future_and_logged_and_spares_the_old_checkpoint(path, caplog):
    dcp.save(sample(1), checkpoint_id=path)
    with before_each_data_file(no_space):
        error = dcp.async_save(sample(2), checkpoint_id=path).exception(DEADLINE)
    assert isinstance(error, dcp.CheckpointException)
    assert "No space" in str(error) and "No space" in caplog.text and len(folders(path)) == 1
    stock.load(state := sample(0), checkpoint_id=path)
    assert frozen(state) == frozen(sample(1))


@pytest.mark.parametrize("load", [dcp.load, lambda state, checkpoint_id: None], ids=["dcp", "own"])
def test_calls_on_one_location_keep_their_order(path, load):
    for n in range(1, 5):
        dcp.async_save({"w": torch.full((99,), n), "n": n}, checkpoint_id=path)
    load(state := {"n": 0}, checkpoint_id=path)
    assert (state["n"] or dist_ckpt.load({}, path)["n"]) == 4


@pytest.mark.parametrize("in_background", [False, True])
def test_a_default_stager_decides_what_is_returned(tmp_path, in_background):
    for name, library in LIBRARIES.items():
        stager = staging.DefaultStager(staging.StagingOptions(False, False, in_background, False))
        result = library.async_save(sample(3), checkpoint_id=tmp_path / name, async_stager=stager)
        assert isinstance(result, state_dict_saver.AsyncSaveResponse) == in_background
        if in_background:
            assert result.staging_completion.result(DEADLINE) is None
        future = result.upload_completion if in_background else result
        assert isinstance(future.result(DEADLINE), dcp.Metadata)
        assert is_ours(tmp_path / name) == (name == "ours")
        stager.close()


def test_the_process_type_writes_in_a_worker(path):
    kind, earlier = state_dict_saver.AsyncCheckpointerType.PROCESS, workers()
    with before_each_data_file(no_space):  # Which reaches only this process.
        future = dcp.async_save(sample(3), checkpoint_id=path, async_checkpointer_type=kind)
        assert future.result(DEADLINE).planner_data["numbered.1.m"] == ("numbered", "1", "m")
    assert len(workers(besides=earlier)) == 1
    stock.load(state := sample(0), checkpoint_id=path)
    assert frozen(state) == frozen(sample(3))
    runtime.part(UnattendedSaves).wind_down()
    assert not workers(besides=earlier)
