"""Compares the common state of all ranks, to find what only some have and what differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from ..serialization.fingerprint import fingerprint, fingerprints_by_key
from .kinds import Path, entries

_DEEPEST = 50
_DICT, _LIST, _STAGE, _VALUE = range(4)


class Outline(NamedTuple):
    """A container's children; a value's fingerprints; or a value under the id of its stage."""

    kind: int
    children: dict[Any, Any]


def outline_of(
    value: Any,
    stages: Mapping[Path, object],
    scopes: Container[Path],
    *,
    compare: bool,
    path: Path = (),
) -> Outline:
    """Only with `compare`, or within `scopes`, do the values count, and not just their places."""
    compare = compare or path in scopes
    is_list = isinstance(value, list) and (not value or any(isinstance(x, dict) for x in value))
    if path in stages or len(path) > _DEEPEST or not (is_list or isinstance(value, dict)):
        leaf = Outline(_VALUE, fingerprints_by_key(value) if compare else {})
        return Outline(_STAGE, {fingerprint(stages[path]): leaf}) if path in stages else leaf
    children = {
        step: outline_of(child, stages, scopes, compare=compare, path=(*path, step))
        for step, child in entries(value)
        # A list has None where a shard was.
        if child is not value and not (is_list and child is None)
    }
    return Outline(_LIST if is_list else _DICT, children)


class Comparison:
    """Each argument has an entry for each rank.

    `containers` are the paths of the dicts and lists that hold its shards. `scopes` has the id of
    its stage for each object that holds optimizers; values in those may differ between stages.
    """

    def __init__(
        self,
        outlines: Sequence[Outline],
        containers: Sequence[Collection[Path]],
        scopes: Sequence[Mapping[Path, str]],
    ) -> None:
        self._scopes = scopes
        # By rank, the entries that it is the first to have.
        self.additions: dict[int, list[Path]] = defaultdict(list)
        self.holders: dict[Path, list[int]] = {}  # Of the entries that not all ranks have.
        self.stages: dict[Path, list[int]] = {}  # The first rank of each, if there are several.
        self.differing: dict[str, list[int]] = defaultdict(list)
        self._containers: dict[Path, set[int]] = defaultdict(set)
        for rank, paths in enumerate(containers):
            for path in paths:
                self._containers[path].add(rank)
        self._walk((), dict(enumerate(outlines)), len(outlines))

    def differing_or_added(self) -> dict[str, list[int]]:
        added = {_name(path): [rank] for rank, paths in self.additions.items() for path in paths}
        return added | self.differing

    def _walk(self, path: Path, nodes: dict[int, Outline], present: int) -> None:
        first_rank, first = next(iter(nodes.items()))
        if first.kind == _VALUE or any(node.kind != first.kind for node in nodes.values()):
            by_stage: dict[object, dict[int, Outline]] = defaultdict(dict)
            for rank, node in nodes.items() if any(n != first for n in nodes.values()) else ():
                by_stage[scope_of(self._scopes[rank], path)][rank] = node
            if len(by_stage) > 1 and None not in by_stage:
                self.stages[path] = [min(own) for own in by_stage.values()]
                for own in by_stage.values():
                    self._walk(path, own, len(own))
                return
        by_step: dict[Any, dict[int, Outline]] = defaultdict(dict)
        for rank, node in nodes.items():
            if node.kind != first.kind:
                self.differing[_name(path)].append(rank)
            elif node.kind != _VALUE:
                for step, child in node.children.items():
                    by_step[step][rank] = child
            elif node.children != first.children:
                for part in first.children | node.children:
                    if first.children.get(part) != node.children.get(part):
                        self.differing[_name(path) + part].append(rank)
        if first.kind == _STAGE and len(by_step) > 1:
            self.stages[path] = [min(holders) for holders in by_step.values()]
        for step, holders in by_step.items():
            if first.kind == _STAGE:
                self._walk(path, holders, len(holders))
            else:
                self._enter((*path, step), holders, first_rank, present)

    def _enter(self, path: Path, nodes: dict[int, Outline], stored_rank: int, present: int) -> None:
        first_rank, first = next(iter(nodes.items()))
        with_shards = self._containers.get(path, set()) - nodes.keys()
        if with_shards and (first.kind == _VALUE or not first.children):
            # It would stand where those ranks need their dict or list.
            if first.kind == _VALUE:
                self.differing[_name(path)] += sorted(with_shards) if first_rank == 0 else nodes
            if not any(node.children for node in nodes.values() if node.kind != _VALUE):
                return
        if first_rank != stored_rank:
            self.additions[first_rank].append(path)
        if (count := len(nodes) + len(with_shards)) < present:
            self.holders[path] = sorted({*nodes, *with_shards})
        if count > 1:
            self._walk(path, nodes, count)


def scope_of(scopes: Mapping[Path, Any], path: Path) -> Any:
    """The entry of the innermost scope around a path, or None."""
    inside = (path[:length] for length in range(len(path), 0, -1))
    return next((scopes[outer] for outer in inside if outer in scopes), None)


def _name(path: Path) -> str:
    return "".join(f"[{step!r}]" for step in path)
