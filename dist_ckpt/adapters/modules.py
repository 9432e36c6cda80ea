"""A module's tensors as leaves, under the names that they have without any wrapper."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn

from ..errors import CheckpointLayoutError
from ..planning.layout import Copies
from ..state.tree import ABSENT, Expansion, Path
from .context import Stored, key_of, shards_of

_WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module"}
_EXTRA_STATE = "_extra_state"


def without_wrapper_attributes(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


class ModuleAdapter:
    def __init__(self, module: nn.Module, path: Path, stored: Stored | None) -> None:
        self.path = path
        self._module, self._stored = module, stored
        self._replicators: list[str] = []
        self._names: dict[int, list[str]] = defaultdict(list)  # Of each parameter, by its id.
        for name, member in module.named_modules(remove_duplicate=False):
            if type(member).__name__ == "FullyShardedDataParallel":
                raise CheckpointLayoutError(
                    f"{key_of(path)!r} is wrapped in FullyShardedDataParallel, whose flat "
                    "parameters have no layout; use fully_shard, or pass its DTensor state dicts"
                )
            if any(base.__name__ == "FSDPModule" for base in type(member).__mro__):
                # After an evaluation FSDP2 holds gathered parameters, which no optimizer knows.
                cast(Any, member).reshard()
            if isinstance(member, nn.parallel.DistributedDataParallel | nn.DataParallel):
                prefix = without_wrapper_attributes(f"{name}.module".lstrip("."))
                self._replicators.insert(0, f"{prefix}.")  # Inner ones first.
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self._names[id(parameter)].append(self._clean(name))

    def names_of(self, parameter: torch.Tensor) -> list[str]:
        """A tied parameter has several."""
        return self._names.get(id(parameter), [])

    def key_for(self, names: list[str]) -> str:
        """The first name's key; on loading, that of the first name that is stored."""
        keys = [self._prefix + name for name in names]
        stored = self._stored.tensors if self._stored else ()
        return next((key for key in keys if key in stored), keys[0])

    def expand(self) -> Expansion:
        state = self._module.state_dict()
        names = {original: self._clean(original) for original in state}
        present = set(names.values())
        ties = {name: tie for tie in self._names.values() for name in tie}
        product: dict[str, Any] = {}
        keys: set[str] = set()
        plain: list[str] = []
        stored = self._stored
        for original, value in state.items():
            name = names[original]
            key = self.key_for([mate for mate in ties.get(name, [name]) if mate in present])
            if is_plain(name, value) or (
                stored
                and key not in stored.tensors
                and stored.holds_plain_tensor((*self.path, name))
            ):
                product[name] = value
                plain.append(original)
            elif key not in keys:
                keys.add(key)
                # Buffers, such as running means, may differ between replicas; DDP's are rank 0's.
                copies = Copies.EQUAL if name in ties else Copies.FIRST
                product[name] = shards_of(key, value, copies)

        if stored:
            tied = (name for name, tie in ties.items() if len(tie) > 1)
            stored.aliases.update(self._prefix + name for name in tied)

        def restore(loaded: Any) -> nn.Module:
            for original in plain:
                if loaded is not ABSENT and names[original] in loaded:
                    state[original] = loaded[names[original]]
                elif stored:
                    stored.note_absent(self._prefix + names[original])
            # The tensors are filled already, unless a hook made them; this lets hooks undo that.
            self._module.load_state_dict(state)
            return self._module

        return Expansion(product, restore)

    @cached_property
    def _prefix(self) -> str:
        """torchtitan and Hugging Face store a model's keys with nothing before them."""
        prefix = f"{key_of(self.path)}."
        if self._stored and self._stored.is_foreign and self.path == ("model",):
            names = [name for tie in self._names.values() for name in tie]
            if not any(prefix + name in self._stored.tensors for name in names) and any(
                name in self._stored.tensors for name in names
            ):
                return ""
        return prefix

    def _clean(self, name: str) -> str:
        name = without_wrapper_attributes(name) if "_mod" in name else name
        for prefix in self._replicators:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name[len(prefix) :]
        return name


def is_plain(name: str, value: object) -> bool:
    """Extra state is common state even as a tensor, since its size may change."""
    return not isinstance(value, torch.Tensor) or name.endswith(_EXTRA_STATE)
