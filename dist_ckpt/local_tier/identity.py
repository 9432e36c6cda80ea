"""Which local files belong to a run, and which of its steps were rolled back.

Both are in one small file. The root's counts; without a root, the hosts' with the most rollbacks.
"""

from __future__ import annotations

import re
import uuid
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..commit.files import publish_file
from ..errors import CheckpointingException, parsing
from ..serialization.limits import parse_json
from ..storage.fields import check_fields, encode_json
from ..storage.store import Store

IDENTITY = "local-tier.json"
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Identity(NamedTuple):
    id: str
    rollbacks: tuple[int, ...] = ()  # The step of each, in order.

    def folder(self, root: Store | None) -> str:
        """A copy of a root has the same id, but is another run."""
        if root is None:
            return f"run-{self.id}"
        return f"run-{self.id}-{crc32(root.path().encode(errors='surrogateescape')):08x}"

    def after_rollback(self, step: int) -> Identity:
        return Identity(self.id, (*self.rollbacks, step))


def checked_run_id(name: object) -> str:
    if not isinstance(name, str) or not _ID.fullmatch(name):
        raise CheckpointingException(
            f"run_id must be up to 100 letters, digits, dots, dashes and underscores, not {name!r}"
        )
    return name


def read_identity(store: Store) -> Identity | None:
    if (found := store.head(IDENTITY, 1 << 20)) is None:
        return None
    with parsing(store.path(IDENTITY)):
        fields = parse_json(found.data)
        check_fields(fields, {"id": str, "rollbacks": [int]})
        if not _ID.fullmatch(fields["id"]):
            raise ValueError("its id is no name for a folder")
    return Identity(fields["id"], tuple(fields["rollbacks"]))


def write_identity(store: Store, identity: Identity) -> None:
    publish_file(store, IDENTITY, encode_json(identity._asdict()))


def identity_of_root(root: Store) -> Identity:
    if (identity := read_identity(root)) is None:
        write_identity(root, identity := Identity(uuid.uuid4().hex[:16]))
    return identity


def note_rollback(root: Store, step: int) -> None:
    """From now on, no host's local step after `step` is restored."""
    if identity := read_identity(root):
        write_identity(root, identity.after_rollback(step))
