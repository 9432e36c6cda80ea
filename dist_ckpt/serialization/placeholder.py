"""Stand-ins for classes and functions that a checkpoint names but that must not run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar


class Placeholder:
    """What a pickle would have made with `type_name`, as inert data.

    `args` are the constructor's arguments and `state` the attributes. `items` holds the elements
    of a list subclass, and `entries` the pairs of a dict subclass.
    """

    type_name: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any = None
    items: list[Any]
    entries: list[tuple[Any, Any]]
    was_called = False  # Otherwise the pickle only allocated it.

    def __new__(cls, *args: Any, **kwargs: Any) -> Placeholder:
        self = super().__new__(cls)
        self.args = (*args, kwargs) if kwargs else args
        self.items, self.entries = [], []
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def __deepcopy__(self, memo: dict[int, Any]) -> Placeholder:
        return self  # It is inert, and the default would nest its attributes inside `state`.

    def __repr__(self) -> str:
        return f"<Placeholder {self.type_name}({', '.join(map(repr, self.args))})>"


def placeholder_class(module: str, name: str) -> type[Placeholder]:
    return type(
        "Placeholder",
        (Placeholder,),
        {"type_name": f"{module}.{name}", "__module__": module, "__qualname__": name},
    )
