"""A module's tensors as leaves, under the names that they have without any wrapper."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn

from ..compat import non_persistent_buffers
from ..errors import CheckpointLayoutError
from ..memory import same_bits
from ..planning.layout import Copies
from ..state.kinds import ABSENT, LEAVES, Expansion, Path, is_dtensor, key_of
from ..subclasses import PLAIN_TYPES, memory_of, unreachable
from .buffers import note_unstored_buffers, warn_of_unfilled_buffers
from .destinations import allocate, request, with_foreign_tensors
from .load_context import LoadContext
from .module_loading import customizes_loading, exact_copies, load_module
from .placed import local_part
from .recording import Recording

_WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module"}
_EXTRA_STATE = "_extra_state"


def without_wrapper_attributes(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


class NameTable:
    """The names of a module's parameters."""

    def __init__(self, module: nn.Module, path: Path) -> None:
        self.path = path
        self._members = dict(module.named_modules(remove_duplicate=False))
        self._replicators: list[str] = []
        for name, member in self._members.items():
            if any(base.__name__ == "FSDPModule" for base in type(member).__mro__):
                # After an evaluation FSDP2 holds gathered parameters, which no optimizer knows.
                cast(Any, member).reshard()
            if isinstance(member, nn.parallel.DistributedDataParallel | nn.DataParallel):
                prefix = without_wrapper_attributes(f"{name}.module".lstrip("."))
                self._replicators.insert(0, f"{prefix}.")  # Inner ones first.
        self._names: dict[int, list[str]] = defaultdict(list)  # Of each parameter, by its id.
        self.parameters: dict[str, nn.Parameter] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self._names[id(parameter)].append(name := self.clean(name))
            self.parameters[name] = parameter

    def names_of(self, parameter: torch.Tensor) -> list[str]:
        """A tied parameter has several."""
        return self._names.get(id(parameter), [])

    def clean(self, name: str) -> str:
        name = without_wrapper_attributes(name) if "_mod" in name else name
        for prefix in self._replicators:
            if name.startswith(prefix):
                name = prefix.removesuffix("module.") + name[len(prefix) :]
        return name

    def stored_key(self, names: list[str]) -> str | None:
        """That of the first of a parameter's names that the checkpoint has."""
        return None

    def stored_names(self, name: str) -> list[str]:
        """The other names that a parameter had, by which it was tied for saving."""
        return []


class ModuleAdapter(NameTable):
    def __init__(self, module: nn.Module, path: Path, stored: LoadContext | None) -> None:
        super().__init__(module, path)
        self._module, self._stored = module, stored
        if any(type(own).__name__ == "FullyShardedDataParallel" for own in self._members.values()):
            raise CheckpointLayoutError(
                f"{key_of(path)!r} is wrapped in FullyShardedDataParallel, whose flat "
                "parameters have no layout; use fully_shard, or pass its DTensor state dicts"
            )

    def state_dict(self) -> dict[str, Any]:
        """With the module's own objects for subclasses, whose `detach` may not share all state."""
        try:
            state = self._module.state_dict()
        except Exception:
            self._name_unreachable()
            raise
        for original, value in state.items():
            if type(value) not in PLAIN_TYPES and isinstance(value, torch.Tensor):
                own = self._tensors.get(self.clean(original))
                kinds = {type(local_part(tensor)) for tensor in (own, value)}
                if own is not None and len(kinds) == 1 and self._is_detached(value, own):
                    state[original] = own
        return state

    def for_saving(
        self, recording: Recording, state: Mapping[str, Any], *, keep_replicators: bool = False
    ) -> dict[str, Any]:
        """`keep_replicators` keeps the "module" of DDP in the names, to load without a module."""
        product: dict[str, Any] = {}
        firsts: dict[object, str] = {}
        for original, value in state.items():
            parameter = self.parameters.get(name := self.clean(original))
            name = without_wrapper_attributes(original) if keep_replicators else name
            key = self._prefix + name
            if is_plain(name, value):
                product[name] = value
            elif parameter is None:
                # Buffers, such as running means, may differ between replicas; DDP's are rank 0's.
                product[name] = recording.leaves(key, value, Copies.FIRST)
                recording.buffers.update(leaf.key for leaf in product[name])
            elif (first := self._first_name(name, parameter, value, firsts)) == name:
                product[name] = recording.leaves(key, value)
            else:
                recording.tie(key, self._prefix + first, product[first])
        note_unstored_buffers(recording, self._unstored_buffers())
        return product

    def for_loading(self, stored: LoadContext) -> Expansion:
        state = self.state_dict()
        leaves: list[Any] = []
        product: dict[str, Any] = {LEAVES: leaves}
        plain: dict[str, str] = {}
        served: set[object] = set()
        self.check_unstored_buffers(stored)
        for original, value in list(state.items()):
            name = self.clean(original)
            if is_plain(name, value):
                if stored.require((*self.path, name), value):
                    plain[original] = name
                    product[name] = with_foreign_tensors(stored, (*self.path, name), value)
                continue
            parameter = self.parameters.get(name)
            mates = [name] if parameter is None else self.names_of(parameter)
            key = self._find(name, original) or self.stored_key(mates) or self._prefix + mates[0]
            if len(mates) > 1:
                if (source := (stored.ties.get(key, key), memory_of(value))) in served:
                    continue
                served.add(source)
            if parameter is None and name not in self._tensors and not self._can_load(original):
                del state[original]
                if memory_of(value) not in self._memories:
                    self._check_unchanged(stored, key, value)
                    continue
            elif self._is_resized(stored, key, original, value):
                value = state[original] = allocate(stored, key)
            copies = Copies.FIRST if parameter is None else Copies.EQUAL
            leaves += request(stored, key, value, copies)

        def restore(loaded: Any) -> nn.Module:
            for original, name in plain.items():
                if loaded is not ABSENT and name in loaded:
                    state[original] = loaded[name]
            # The tensors are filled already, unless a hook made them; this lets hooks undo that.
            with exact_copies(stored.has_subclasses):
                load_module(self._module, state, state)
            return self._module

        return Expansion(product, restore)

    def check_unstored_buffers(self, stored: LoadContext) -> None:
        warn_of_unfilled_buffers(stored, self._unstored_buffers(), self._members.values())

    def stored_key(self, names: list[str]) -> str | None:
        return next(filter(None, map(self._find, names)), None)

    def stored_names(self, name: str) -> list[str]:
        key = self._stored.ties.get(self._prefix + name, "") if self._stored else ""
        return [key.removeprefix(self._prefix)] if key.startswith(self._prefix) and key else []

    def _find(self, name: str, original: str = "") -> str | None:
        """A state dict that was saved as plain tensors has its wrappers' names."""
        if self._stored is None:
            return None
        for own in (name, original) if original else (name,):
            if key := self._stored.find((*self.path, own), self._prefix + own):
                return key
        return None

    def _first_name(self, name: str, parameter: Any, value: Any, firsts: dict[object, str]) -> str:
        """A hook may have given one name of a tied parameter a value of its own."""
        if len(self.names_of(parameter)) == 1:
            return name
        return firsts.setdefault((id(parameter), memory_of(value)), name)

    def _is_resized(self, stored: LoadContext, key: str, original: str, value: Any) -> bool:
        """Whether the module will take the stored shape, as an observer of quantization does."""
        info = stored.info(key)
        if nn.parameter.is_lazy(value):
            return info is not None
        differs = info and info.dtype and not is_dtensor(value) and info.shape != value.shape
        is_buffer = self.clean(original) not in self.parameters
        return bool(differs) and is_buffer and self._can_load(original)

    def _can_load(self, original: str) -> bool:
        """Whether code of the module's own may deal with an entry that torch would refuse."""
        steps = without_wrapper_attributes(original).split(".")
        prefixes = {".".join(steps[:count]) for count in range(len(steps))}
        return any(prefix in self._customized for prefix in prefixes)

    def _check_unchanged(self, stored: LoadContext, key: str, value: Any) -> None:
        """For an entry that a module reports but cannot take, as 4-bit bitsandbytes does."""
        if stored.info(key) is None:
            stored.note_absent(key)
        elif not same_bits(value, stored.read_now(stored.unread(key))):
            raise CheckpointLayoutError(
                f"{key!r} differs from the stored one, and its module has no way to load it; "
                "build the module from the same weights as for saving"
            )

    def _is_detached(self, value: Any, own: Any) -> bool:
        """Rather than made by a hook. Of an opaque tensor, that cannot be told."""
        value, own = local_part(value), local_part(own)
        return memory_of(own) in (memory_of(value), (id(own),))

    def _name_unreachable(self) -> None:
        for name, tensor in self._tensors.items():
            try:
                if not nn.parameter.is_lazy(tensor):
                    tensor.detach()
            except Exception as error:
                raise unreachable(self._prefix + name, tensor, error) from error

    def _unstored_buffers(self) -> dict[str, torch.Tensor]:
        return {
            self._prefix + self.clean(f"{prefix}.{name}".lstrip(".")): buffer
            for prefix, member in self._members.items()
            for name, buffer in non_persistent_buffers(member)
        }

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        buffers = self._module.named_buffers(remove_duplicate=False)
        return {self.clean(name): buffer for name, buffer in buffers} | self.parameters

    @cached_property
    def _memories(self) -> set[object]:
        return set(map(memory_of, self._tensors.values()))

    @cached_property
    def _customized(self) -> set[str]:
        members = self._members.items()
        return {without_wrapper_attributes(n) for n, own in members if customizes_loading(own)}

    @cached_property
    def _prefix(self) -> str:
        """torchtitan and Hugging Face store a model's keys with nothing before them."""
        prefix = f"{key_of(self.path)}."
        if self._stored and self._stored.source.is_foreign and self.path == ("model",):
            keys = {*self._stored.source.tensors, *self._stored.source.unsupported}
            if not any(prefix + name in keys for name in self.parameters) and any(
                name in keys for name in self.parameters
            ):
                return ""
        return prefix


def is_plain(name: str, value: object) -> bool:
    """Extra state is common state even as a tensor, since its size may change."""
    return not isinstance(value, torch.Tensor) or name.endswith(_EXTRA_STATE)
