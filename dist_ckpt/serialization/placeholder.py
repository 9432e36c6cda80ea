"""Stand-ins for classes and functions that a checkpoint names but that must not run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar


class Placeholder:
    """What a pickle would have made with `type_name`, as inert data.

    `args` are the constructor's arguments and `state` the attributes. `items` holds the elements
    of a list subclass, or the pairs of a dict subclass.
    """

    type_name: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any = None
    items: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Placeholder:
        self = super().__new__(cls)
        self.args = (*args, kwargs) if kwargs else args
        self.items = []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def __deepcopy__(self, memo: dict[int, Any]) -> Placeholder:
        return self  # It is inert, and the default would nest its attributes inside `state`.

    def __repr__(self) -> str:
        return f"<Placeholder {self.type_name}({', '.join(map(repr, self.args))})>"


def placeholder_class(module: str, name: str) -> type[Placeholder]:
    return type("Placeholder", (Placeholder,), {"type_name": f"{module}.{name}"})
