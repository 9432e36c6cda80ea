"""What every strategy must do, as tests that a plug-in's own suite inherits."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import pytest
import torch

from .. import dist_checkpointing as api
from ..commit.record import COMMON_PT, INDEX, save_folders
from ..memory import dtype_name
from ..storage.location import open_store
from ..storage.store import Store
from .samples import blank, flat_slabs, matches, model_state, slabs, values

_DEADLINE = 90
_RANK_PROGRAM = (
    "import pickle, sys; sys.path[:], work = pickle.load(open(sys.argv[1], 'rb')); "
    "pickle.loads(work)(int(sys.argv[2]))"
)


class StrategyConformance:
    """Subclass it as `Test...` and set `strategy` to a registered name, or to an instance.

    The matching load strategy must be registered. To test at a URL, override the fixtures
    `location` and `storage_options`.
    """

    strategy: ClassVar[Any]
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
        *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
    )

    @pytest.fixture
    def location(self, tmp_path: Path) -> str:
        return str(tmp_path / "checkpoint")

    @pytest.fixture
    def storage_options(self) -> dict[str, Any] | None:
        return None

    @pytest.fixture(autouse=True)
    def _bind(self, location: str, storage_options: dict[str, Any] | None) -> None:
        self._location = location
        self._options: dict[str, Any] = {"storage_options": storage_options}

    def _save(self, state: dict[str, Any], **options: Any) -> Any:
        options |= self._options
        return api.save(state, self._location, self.strategy, timeout=_DEADLINE, **options)

    def _load(self, state: dict[str, Any], **options: Any) -> Any:
        return api.load(state, self._location, timeout=_DEADLINE, **options, **self._options)

    def _loads_as(self, state: dict[str, Any], **options: Any) -> bool:
        return matches(self._load(blank(state), **options), state)

    def _store(self) -> Store:
        return open_store(self._location, self._options["storage_options"])

    def _data_files(self) -> list[str]:
        """The strategy's own files, largest first."""
        store = self._store()
        [folder] = save_folders(store)
        names = [
            f"{folder}/{name}" for name in store.list(folder) if name not in (COMMON_PT, INDEX)
        ]
        for name in names:
            if store.size(name) is None:
                names += [f"{name}/{child}" for child in store.list(name)]
        return sorted(filter(store.size, names), key=store.existing_size, reverse=True)

    def test_every_dtype_keeps_its_bits(self) -> None:
        state = {
            name: slabs(name, values(name, (6, 10), dtype), 1, [3])
            for name, dtype in zip(map(dtype_name, self.dtypes), self.dtypes, strict=True)
        }
        self._save(state)
        assert self._loads_as(state)

    def test_empty_and_scalar_tensors(self) -> None:
        shapes = {"scalar": (), "empty": (0,), "no_columns": (3, 0), "one": (1, 1)}
        state = {
            key: api.ShardedTensor.from_rank_offsets(key, values(key, shape))
            for key, shape in shapes.items()
        }
        self._save(state)
        assert self._loads_as(state)
        stored = api.load_tensors_metadata(self._location, **self._options)
        assert {key: leaf.global_shape for key, leaf in stored.items()} == shapes

    def test_a_state_without_shards(self) -> None:
        self._save({"step": 3})
        assert self._load({}) == {"step": 3}

    def test_keys_may_hold_any_character(self) -> None:
        keys = ["a/b", "a", "a.b", "A", "..", ".", " x y ", "b[0]*?", "ü%2F", "index", "k" * 300]
        state: dict[str, Any] = {
            key: [
                api.ShardedTensor.from_rank_offsets(key, values(key, (3,))),
                api.ShardedObject(f"{key}!", key, (1,), (0,)),
            ]
            for key in keys
        }
        self._save(state)
        assert self._loads_as(state)

    @pytest.mark.parametrize("memory_budget", [8192, 64 << 20])
    def test_any_cut_loads_as_any_other(self, memory_budget: int) -> None:
        whole = values("w", (7, 61, 53))
        cuts = [
            slabs("w", whole, 0, [2, 2, 3]),
            slabs("w", whole, 2, [1, 30]),
            flat_slabs("w", whole, [1, 5000, 5003, 17_001]),
        ]
        for saved in cuts:
            self._save({"w": saved})
            for wanted in cuts:
                assert self._loads_as({"w": wanted}, memory_budget=memory_budget)

    def test_a_part_loads_with_a_cast_and_padding(self) -> None:
        whole = torch.arange(40, dtype=torch.float32).view(10, 4)
        self._save({"w": slabs("w", whole, 0, [4])})
        data = torch.ones(6, 4, dtype=torch.float64)
        leaf = api.ShardedTensor.from_rank_offsets("w", data, (0, 1, 2), allow_shape_mismatch=True)
        self._load({"w": leaf}, validate_access_integrity=False)
        assert torch.equal(data, torch.cat([whole[6:], torch.zeros(2, 4)]).double())

    def test_objects_common_state_and_content_metadata(self) -> None:
        objects = [
            api.ShardedObject("o", {"t": values("o", (2,), step=n)}, (3,), (n,)) for n in range(3)
        ]
        self._save({"o": objects, "lr": 0.5}, content_metadata={"version": 2})
        assert self._loads_as({"o": objects, "lr": 0.5, "content_metadata": {"version": 2}})
        stored = api.load_sharded_metadata(self._location, **self._options)
        assert set(stored) == {leaf.unique_key for leaf in objects}

    def test_an_overwrite_leaves_only_the_new_state(self) -> None:
        self._save(model_state(0, 1) | {"old": slabs("old", values("old", (4,)), 0, [])})
        self._save(model_state(0, 1, step=1))
        assert self._loads_as(model_state(0, 1, step=1), strict="raise_all")
        assert len(save_folders(self._store())) == 1

    def test_removing_keys_keeps_the_rest(self) -> None:
        state = model_state(0, 1)
        self._save(state)
        api.remove_sharded_tensors(self._location, "rows", **self._options)
        del state["rows"]
        assert self._loads_as(state, strict="raise_all")

    @pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "swap"])
    @pytest.mark.parametrize("kind", ["tensor", "object"])
    def test_damage_is_an_error_that_names_the_key(self, kind: str, damage: str) -> None:
        def state(step: int) -> dict[str, Any]:
            data = values("victim", (200, 300), step=step)
            if kind == "object":
                return {"x": api.ShardedObject("victim", data, (1,), (0,))}
            return {"x": api.ShardedTensor.from_rank_offsets("victim", data)}

        store = self._store()
        self._save(state(0))
        other_steps = store.read_bytes(self._data_files()[0])
        self._save(state(1))
        name = self._data_files()[0]
        content = bytearray(store.read_bytes(name))
        content[len(content) // 2] ^= 1
        store.delete(name)
        if damage != "delete":
            damaged = {"flip": content, "truncate": content[:1000], "swap": other_steps}
            store.write_bytes(name, bytes(damaged[damage]))
        with pytest.raises(api.CheckpointCorruptError, match="victim"):
            self._load(blank(state(1)))

    @pytest.mark.parametrize("persistent", [False, True])
    def test_an_asynchronous_save_holds_the_values_at_the_call(self, persistent: bool) -> None:
        state = model_state(0, 1)
        with api.AsyncCallsQueue(persistent) as queue:
            request = self._save(state, async_sharded_save=True)
            state["rows"].data.zero_()
            queue.schedule_async_request(request)
            assert not api.check_is_distributed_checkpoint(self._location, **self._options)
        assert self._loads_as(model_state(0, 1))

    def test_several_ranks_store_each_byte_once(self, tmp_path: Path) -> None:
        """Two processes save, synchronously and not; this one loads under other cuts."""
        strategy = self.strategy
        if not isinstance(strategy, api.SaveShardedStrategy):
            name = (strategy,) if isinstance(strategy, str) else strategy
            strategy = api.get_default_strategy(api.StrategyAction.SAVE_SHARDED, *name)
        location = self._location
        options: dict[str, Any] = self._options | {"timeout": _DEADLINE}

        def work(rank: int) -> None:
            meeting = f"file://{tmp_path}/meeting"
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
            api.save(model_state(rank, 2), f"{location}-sync", strategy, **options)
            api.async_save(model_state(rank, 2, 1), location, strategy, **options).result()
            torch.distributed.destroy_process_group()

        _run_ranks(work, 2, tmp_path / "work.pickle")
        whole = model_state(0, 1, step=1)
        assert self._loads_as(whole)
        stored = sum(map(self._store().existing_size, self._data_files()))
        assert stored < 1.5 * whole["copies"][0].data.nbytes
        self._location = f"{location}-sync"
        for rank in range(3):
            part = model_state(rank, 3)
            assert self._loads_as(part, validate_access_integrity=False)


def _run_ranks(work: Any, size: int, file: Path) -> None:
    file.write_bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps(work))))
    command = [sys.executable, "-c", _RANK_PROGRAM, str(file)]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(size)]
    try:
        assert [process.wait(_DEADLINE) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
            process.wait()
