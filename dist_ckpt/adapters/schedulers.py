"""A scheduler's state, which lists values for its optimizer's groups by their position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import CheckpointLayoutError
from ..serialization.fingerprint import fingerprint
from ..state.kinds import ABSENT, Path, follow, key_of, mapped
from .load_context import LoadContext
from .optimizer_loading import OptimizerLoad
from .recording import Label, Stage
from .stored_optimizer import StageValue, choose_stage_value

_PER_GROUP = ("lr", "lrs", "lr_lambdas", "momentums", "base_values")
_NOT_PER_GROUP = ("_schedulers", "_milestones", "milestones", "_schedule_phases")

_Place = tuple[Any, int, int]  # A stored state, a position in its groups, and their number.


def fitted_state(
    stored: LoadContext,
    path: Path,
    values: Sequence[StageValue],
    current: Any,
    stage: Stage,
    optimizer: OptimizerLoad | None,
) -> Any:
    """The state for a scheduler whose groups are another stage's, or in another order.

    ABSENT if the one in the common state fits as it is.
    """
    key = key_of(path)
    is_staged = bool(values) and values[0].stage is not None
    is_known = any(other == stage for other, _ in values)
    places = _places(values, optimizer) if optimizer and not is_known else []
    if None in places or not places:
        return choose_stage_value(values, stage, key) if is_staged else ABSENT
    in_order = [(position, len(places)) for position in range(len(places))]
    if len({id(place[0]) for place in places}) == 1 and [p[1:] for p in places] == in_order:
        return places[0][0] if is_staged else ABSENT
    states = {id(state): stored.read_now(state) for state, _, _ in places}
    return _rearranged(key, current, [(states[id(state)], *rest) for state, *rest in places])


def _places(values: Sequence[StageValue], optimizer: OptimizerLoad) -> list[Any]:
    """For each of the optimizer's groups, where the stored schedulers have it."""
    known: dict[tuple[Label, ...], _Place] = {}
    for stage, state in values:
        for groups in optimizer.saved_stages if stage is None else [stage]:
            known |= {labels: (state, at, len(groups)) for at, labels in enumerate(groups)}
    return [known.get(labels) if labels is not None else None for labels in optimizer.sources]


def _rearranged(key: str, current: Any, places: Sequence[Any]) -> Any:
    first, _, count = places[0]

    def arrange(value: Any, path: Path) -> Any:
        own = follow(current, path)
        others = [follow(state, path) for state, _, _ in places]
        name = str(path[-1]) if path else ""
        is_list = type(value) in (list, tuple) and len(value) == count
        if is_list and name not in _NOT_PER_GROUP and all(type(x) is type(value) for x in others):
            if all(len(x) == place[2] for x, place in zip(others, places, strict=True)):
                new = type(value)(x[place[1]] for x, place in zip(others, places, strict=True))
                if name.endswith(_PER_GROUP) or fingerprint(new) == fingerprint(own):
                    return new
            if fingerprint(value) != fingerprint(own):
                raise _unfit(key, path, "may list a value for each parameter group")
        elif not isinstance(value, dict | list) and len(set(map(fingerprint, others))) > 1:
            raise _unfit(key, path, "differed between pipeline stages")
        return value

    return mapped(first, arrange)


def _unfit(key: str, path: Path, problem: str) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"'{key}.{key_of(path)}' {problem}, and the optimizer now has other groups; give it the "
        "groups that it had for saving, in that order, or leave the scheduler out"
    )
