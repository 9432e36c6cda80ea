"""Which way to commit a store calls for."""

from __future__ import annotations

from ..storage.store import Store
from .conditional import ConditionalTransaction
from .rename import RenameTransaction
from .transaction import Transaction


def transaction_type(store: Store) -> type[Transaction]:
    return ConditionalTransaction if store.has_atomic_put else RenameTransaction
