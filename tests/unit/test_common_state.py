"""Plain values and objects: what comes back, what is refused, and that nothing in a file runs."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import os
import pathlib
import pickle
import random
import signal
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dist_ckpt
from dist_ckpt import LocalNonpersistentObject, ShardedObject
from dist_ckpt.testing.samples import same_bits, values
from tests.support.helpers import warnings_of, whole


class Mode(enum.Enum):
    FAST = 1


class Outer:
    class Inner(enum.IntFlag):
        A = 1
        B = 2


@dataclasses.dataclass
class Config:
    size: int


def same(loaded, saved):
    if type(loaded) is not type(saved):
        return False
    if isinstance(saved, torch.Tensor):
        extras = (loaded.requires_grad, vars(loaded)) == (saved.requires_grad, vars(saved))
        return extras and same_bits(loaded, saved)
    if isinstance(saved, np.ndarray):
        return loaded.dtype == saved.dtype and loaded.tolist() == saved.tolist()
    if isinstance(saved, io.BytesIO):
        return loaded.getvalue() == saved.getvalue()
    if isinstance(saved, dict):
        return same(list(loaded.items()), list(saved.items()))
    if isinstance(saved, list | tuple):
        return len(loaded) == len(saved) and all(map(same, loaded, saved))
    return loaded == saved or repr(loaded) == repr(saved) == "nan"


def tagged(tensor):
    tensor.tag = "kept"
    return tensor


UNUSUAL = {
    "keys": {
        1: "int",
        "1": "str",
        (2, "x"): None,
        None: 0,
        1.5: b"",
        "a.b": 1,
        "": 2,
        Mode.FAST: 3,
    },
    "empty": [{}, [], (), set(), "", collections.OrderedDict()],
    "numbers": [
        1 << 80,
        -0.0,
        float("nan"),
        float("inf"),
        1j,
        True,
        np.float32(2),
        np.int64(3),
        np.bool_(True),
    ],
    "bytes": [b"\xff\x00", bytearray(b"ab"), io.BytesIO(b"xyz"), "\udcff é"],
    "containers": [
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=2),
        collections.Counter("aab"),
        frozenset([1]),
        range(3),
        slice(1, 2),
        torch.Size([2]),
    ],
    "arrays": [
        np.arange(6.0).reshape(2, 3).T,
        np.array(["ab"]),
        np.array([None, 1]),
        np.empty((0, 2)),
    ],
    "tensors": [
        torch.tensor(3),
        values("t", (4, 4), torch.bfloat16)[1:, ::2],
        torch.empty(0, 3),
        torch.ones(2, requires_grad=True),
        tagged(torch.nn.Parameter(torch.ones(2))),
        tagged(torch.ones(1)),
        torch.tensor([1j]).conj(),
    ],
    "names": [torch.float16, torch.device("cpu"), np.dtype("<u4"), np.float32, bytes, int],
    "settings": argparse.Namespace(a=pathlib.Path("/x"), b=signal.SIGTERM, c=Outer.Inner(3)),
    "time": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)],
    "rng": [
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        torch.get_rng_state(),
    ],
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_values_come_back_as_they_were(path, name):
    value = UNUSUAL[name]
    dist_ckpt.save({"plain": value, "object": ShardedObject("o", value, (1,), (0,))}, path)
    loaded = dist_ckpt.load({"object": ShardedObject("o", None, (1,), (0,))}, path)
    assert same(loaded["plain"], value)
    assert same(loaded["object"], value)


def nested(tensor, plain, local):
    def leaf(key):
        return whole(key, tensor.clone())

    return {
        0: [plain, leaf("a"), {"w": leaf("b"), "lr": plain}, [leaf("c")], plain],
        "ordered": collections.OrderedDict(z=leaf("d"), a=plain),
        "tuple": (leaf("e"), plain, LocalNonpersistentObject(local)),
        "local": LocalNonpersistentObject(local),
    }


def test_leaves_and_plain_values_keep_their_places(path):
    t = values("t", (2,))
    dist_ckpt.save(nested(t, "saved", lambda: "not picklable") | {"more": 1}, path)
    loaded = dist_ckpt.load(nested(torch.zeros(2), "template", "mine") | {"not stored": 1}, path)
    expected = {
        0: ["saved", t, {"w": t, "lr": "saved"}, [t], "saved"],
        "ordered": collections.OrderedDict(z=t, a="saved"),
        "tuple": (t, "saved", "mine"),
        "local": "mine",
        "more": 1,
    }
    assert same(loaded, expected)


def test_save_and_load_leave_their_argument_unchanged(path):
    factory = dist_ckpt.ShardedTensorFactory(
        "f", torch.ones(2), lambda key, t, *_: [whole(key, t)], torch.cat
    )
    inner = [factory, LocalNonpersistentObject(1), whole("w", torch.ones(1))]
    state = {"list": list(inner)}
    dist_ckpt.save(state, path, content_metadata={"v": 1, "dp_cp_group": object()})
    loaded = dist_ckpt.load(state, path)
    assert list(state) == ["list"]
    assert all(now is before for now, before in zip(state["list"], inner, strict=True))
    assert dist_ckpt.load_content_metadata(path) == {"v": 1}
    assert dist_ckpt.load_content_metadata(preloaded_state_dict=loaded) == {"v": 1}


def test_a_value_that_contains_itself(path):
    loop = {"name": "loop"}
    loop["self"] = loop
    dist_ckpt.save({"loop": loop}, path)
    loaded = dist_ckpt.load({}, path)["loop"]
    assert loaded["self"] is loaded


@pytest.mark.parametrize(
    "value",
    [
        Config(1),
        lambda: 0,
        os.system,
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
        collections.namedtuple,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_load_could_not_restore_is_refused_by_key(path, value):
    state = {"ok": 1, "trainer": [0, argparse.Namespace(hook=value)]}
    with pytest.raises(dist_ckpt.CheckpointingException, match=r"state\['trainer'\]\[1\]\.hook"):
        dist_ckpt.save(state, path)
    with pytest.raises(dist_ckpt.CheckpointingException, match=r"the object 'o'\['x'\]"):
        dist_ckpt.save({"o": ShardedObject("o", {"x": value}, (1,), (0,))}, path)
    assert not path.exists()


def test_safe_globals_extend_the_allow_list(path):
    with torch.serialization.safe_globals([Config]):
        dist_ckpt.save({"config": Config(4), "w": whole("w", torch.ones(1))}, path)
    common, [message] = warnings_of(dist_ckpt.load_common_state_dict, path)
    assert "test_common_state.Config" in message
    assert isinstance(common["config"], dist_ckpt.Placeholder)
    assert common["config"].state == {"size": 4}
    with pytest.raises(dist_ckpt.CheckpointingException, match="placeholder for"):
        dist_ckpt.save(common, path)
    dist_ckpt.remove_sharded_tensors(path, "w")
    with torch.serialization.safe_globals([Config]):
        assert dist_ckpt.load_common_state_dict(path) == {"config": Config(4)}


class Runs:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def foreign(path):
    """Makes a checkpoint whose common state is the given pickle."""

    def make(pickled):
        dcp.save({"w": torch.ones(1)}, checkpoint_id=path, no_dist=True)
        with zipfile.ZipFile(path / "common.pt", "w") as archive:
            archive.writestr("common/data.pkl", pickled)
        return path

    return make


def test_code_in_a_checkpoint_does_not_run(foreign, tmp_path):
    witness = tmp_path / "ran"
    nested_file = io.BytesIO()
    torch.save(Runs(os.mkdir, (str(witness),)), nested_file)
    payloads = {
        "direct": Runs(os.mkdir, (str(witness),)),
        "eval": Runs(eval, (f"open({str(witness)!r}, 'w')",)),
        "method": Runs(pathlib.Path.touch, (witness,)),
        "nested": Runs(torch.storage._load_from_bytes, (nested_file.getvalue(),)),
    }
    path = foreign(pickle.dumps(payloads, protocol=2))
    common, [_] = warnings_of(dist_ckpt.load_common_state_dict, path)
    assert all(isinstance(common[key], dist_ckpt.Placeholder) for key in payloads)
    (path / ".metadata").write_bytes(pickle.dumps(payloads["direct"]))
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match=r"\.metadata"):
        dist_ckpt.load_plain_tensors(path)
    assert not witness.exists()


@pytest.mark.parametrize(
    "pickled",
    [
        pickle.dumps(Runs(bytearray, (1 << 40,)), 2),
        pickle.dumps(Runs(list, (range(1 << 40),)), 2),
        pickle.dumps(Runs(np.ndarray, ((1,), "O", b"12345678")), 2),
        b"\x80\x02cargparse\nNamespace\nN}X\x01\x00\x00\x00xK\x01s\x86b.",
    ],
    ids=["length", "range", "pointers", "class attribute"],
)
def test_allowed_classes_cannot_be_misused(foreign, pickled):
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match=r"common\.pt"):
        dist_ckpt.load_common_state_dict(foreign(pickled))
    assert not hasattr(argparse.Namespace, "x")
