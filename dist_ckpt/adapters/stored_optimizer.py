"""An optimizer as a checkpoint holds it, whichever library or release wrote it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import CheckpointLayoutError
from ..serialization.fingerprint import fingerprint
from ..state.kinds import ABSENT, Path, follow, key_of
from ..state.notes import STAGES
from .load_context import LoadContext
from .nested_state import lift_tensors
from .optimizer_saving import GROUPS, UNOWNED
from .recording import Label, Stage


class StageValue(NamedTuple):
    stage: Stage | None  # None if all ranks had this one.
    value: Any


def stage_values(stored: LoadContext, path: Path) -> list[StageValue]:
    """What each pipeline stage saved at a path."""
    if noted := stored.notes.get(STAGES, {}).get(path):
        return [StageValue(*entry) for entry in noted]
    value = follow(stored.outline, path)
    return [] if value is ABSENT else [StageValue(None, value)]


def choose_stage_value(values: Sequence[tuple[Stage | None, Any]], stage: Stage, key: str) -> Any:
    """The value of this stage, or the one on which all that had its parameters agree."""
    own = {label for group in stage for label in group}
    meeting = []
    for other, value in values:
        if other is None or other == stage:
            return value
        if not own.isdisjoint(label for group in other for label in group):
            meeting.append(value)
    if len(set(map(fingerprint, meeting))) > 1:
        raise CheckpointLayoutError(
            f"{key!r} differed between pipeline stages whose parameters this rank now has "
            "together; load it under the layout that saved it, or leave it out"
        )
    return meeting[0] if meeting else ABSENT


def stored_optimizer(
    stored: LoadContext, path: Path, names: Collection[str] = ()
) -> dict[str, Any]:
    """Its state dict by label, with the groups of all stages, and an `Unread` for each tensor.

    `names` are those of the parameters, for a checkpoint whose groups do not list them.
    """
    key, plain = key_of(path), follow(stored.outline, path)
    plain = dict(plain) if isinstance(plain, dict) else {}
    groups = [group for _, own in stage_values(stored, (*path, GROUPS)) for group in own]
    listed = (label for group in groups for label in group.get("params", ()))
    # DCP turns numbers into text.
    labels: dict[str, Label] = {str(label): label for label in (*names, *listed)}
    state: dict[Label, dict[Any, Any]] = {}
    unowned = {}
    for label, own in dict(plain.pop("state", None) or {}).items():
        if str(label) in labels:
            state[labels[str(label)]] = dict(own) if isinstance(own, dict) else lift_tensors(own)
        elif not isinstance(own, dict) or int in map(type, labels.values()):
            unowned[label] = own
        else:  # Another stage's, in a checkpoint that has only the first one's groups.
            state[label] = dict(own)
    prefix = f"{key}.state."
    for own_key in stored.keys_below(prefix):
        if found := _split_key(own_key[len(prefix) :], labels):
            state.setdefault(found[0], {})[found[1]] = stored.unread(own_key)
    # torchtitan flattens both into keys such as "param_groups.<name>.lr".
    flat_groups: dict[Label, dict[str, Any]] = {}
    for flat in [flat for flat in plain if str(flat).startswith(("state.", f"{GROUPS}."))]:
        section, _, rest = flat.partition(".")
        value = plain.pop(flat)
        if found := _split_key(rest, labels):
            label, kind = found
            (state if section == "state" else flat_groups).setdefault(label, {})[kind] = value
    groups += [settings | {"params": [label]} for label, settings in flat_groups.items()]
    return plain | {"state": state, GROUPS: groups} | ({UNOWNED: unowned} if unowned else {})


def by_label(state: dict[str, Any]) -> dict[str, Any]:
    """A state dict that is in memory, in the form that `stored_optimizer` gives."""
    labels = {label for group in state[GROUPS] for label in group["params"]}
    entries = state.get("state", {})
    if int not in map(type, labels):
        return state | {"state": entries}
    owned = {label: lift_tensors(own) for label, own in entries.items() if label in labels}
    return state | {"state": owned, UNOWNED: {k: v for k, v in entries.items() if k not in labels}}


def _split_key(key: str, labels: Mapping[str, Label]) -> tuple[Label, str] | None:
    """The parameter that "<label>.<kind>" begins with, and the kind. Both may hold dots."""
    name = key
    while name := name.rpartition(".")[0]:
        if name in labels:
            return labels[name], key[len(name) + 1 :]
    return None
