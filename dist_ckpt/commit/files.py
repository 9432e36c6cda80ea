"""Plain files that appear under their names whole, or not at all.

A file is written as a hidden draft beside its place. Drafts have an `owner`, so that a run can
delete what a killed one left without disturbing runs that write other files in the same folder.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import CheckpointingException
from ..reporting import log
from ..storage.store import FileWriter, Store

Content = bytes | Callable[[FileWriter], object]  # Or a function that writes them.

DRAFT_PREFIX = ".dist-ckpt-draft-"
_DRAFT = re.compile(re.escape(DRAFT_PREFIX) + r"[0-9a-f]{12}-(.*)", re.DOTALL)
_OWNER_LENGTH = 100  # File systems limit the length of a name.


def publish_file(
    store: Store, name: str, content: Content, size_hint: int = 0, *, owner: str = ""
) -> None:
    """Durably make or replace a file of any size."""
    if store.has_atomic_put:  # A bucket has no rename, but shows an object only once it is whole.
        _write(store, name, content, size_hint)
    else:
        with draft_file(store, name, content, size_hint, owner=owner) as publish:
            publish()


@contextmanager
def draft_file(
    store: Store, name: str, content: Content, size_hint: int = 0, *, owner: str = ""
) -> Iterator[Callable[[], None]]:
    """Write a file now, and give the function that publishes it. In a bucket that is a copy."""
    draft = f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}-{owner[-_OWNER_LENGTH:]}"

    def publish() -> None:
        if store.has_atomic_put:
            store.put(name, store.read_bytes(draft))
        else:
            store.promote(draft, name)

    try:
        _write(store, draft, content, size_hint)
        yield publish
    finally:
        clean_up(lambda: store.delete_file(draft))


def _write(store: Store, name: str, content: Content, size_hint: int) -> None:
    if isinstance(content, bytes):
        store.write_bytes(name, content)
    else:
        with store.create(name, size_hint) as file:
            content(file)


def leftover_drafts(store: Store, owner: str = "") -> list[str]:
    matches = filter(None, map(_DRAFT.fullmatch, store.list()))
    return [match[0] for match in matches if match[1] == owner[-_OWNER_LENGTH:]]


def delete_drafts(store: Store, owner: str = "") -> None:
    for name in leftover_drafts(store, owner):
        store.delete(name)


def clean_up(delete: Callable[[], object]) -> None:
    """A failure to tidy up must neither undo a success nor hide the error that is on its way."""
    try:
        delete()
    except CheckpointingException as error:
        log.warning("Drafts stay until the next run there: %s", error)
