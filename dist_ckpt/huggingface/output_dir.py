"""A Trainer's folders `checkpoint-<n>`, ours and the stock Trainer's. Only the first rank looks."""

from __future__ import annotations

import json
import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from typing import Literal

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..commit.claims import pending_saves
from ..commit.files import publish_file
from ..commit.garbage import delete_saves, is_protected
from ..commit.record import save_folders
from ..errors import CheckpointCorruptError, abridge
from ..storage.location import Storage
from ..storage.store import Store
from ..training.steps import FileCheck, Steps
from .saving import holds

Status = Literal["whole", "unfinished", "damaged"]

PREFIX = f"{PREFIX_CHECKPOINT_DIR}-"
_STOCK_WEIGHTS = ("model*.safetensors*", "pytorch_model*", "adapter_model.*", "global_step*")
_JIT_MARK = "checkpoint-is-incomplete.txt"


class OutputDir:
    def __init__(self, root: str, timeout: float) -> None:
        self._steps = Steps(root, Storage(None, timeout), PREFIX)
        self._files = FileCheck(self._steps)
        self._rotating = threading.Lock()

    def location(self, step: int) -> str:
        return self._steps.location(step)

    def numbers(self) -> list[int]:
        return self._steps.numbers()

    def status(self, step: int) -> Status:
        found = self._files(step)
        if found and found.saved.status == "committed":
            return "whole"
        store = self._steps.store().child(f"{PREFIX}{step}")
        if not save_folders(store) and _is_finished_by_stock(store):
            return "whole"
        is_unfinished = not found or found.saved.status in ("unfinished", "foreign")
        return "unfinished" if is_unfinished else "damaged"

    def newest(self) -> tuple[str | None, list[str]]:
        """The newest whole folder, and what to say about those that are passed over."""
        passed: dict[str, Status] = {}
        for step in reversed(self.numbers()):
            if (status := self.status(step)) == "whole":
                where = self.location(step)
                return where, [f"Resuming from {where}, since {_list(passed)}"] if passed else []
            passed[f"{PREFIX}{step}"] = status
        if "damaged" in passed.values():
            raise CheckpointCorruptError(
                f"No checkpoint in {self._steps.root} can be used: {_list(passed)}. Move them "
                "away to start from scratch"
            )
        return None, [f"Starting from scratch, since {_list(passed)}"]

    def make_folder(self, step: int) -> str | None:
        """Sets aside what the stock Trainer wrote for this step, and returns its new name."""
        root, name, aside = self._steps.store(), f"{PREFIX}{step}", None
        if root._on_disk(os.path.lexists, name):
            with self._rotating:  # Which may be deleting an earlier run's folder of this step.
                if _has_stock_weights(root.child(name)) and not save_folders(root.child(name)):
                    aside = f"replaced-{name}-{uuid.uuid4().hex[:8]}"
                    aside = aside if root.rename(name, aside) else None
        root._on_disk(partial(os.makedirs, exist_ok=True), name)
        return aside

    def complete(self, step: int, files: Mapping[str, bytes], replaced: str | None) -> None:
        """After the commit."""
        store = self._steps.store()
        write_files(store.child(f"{PREFIX}{step}"), files)
        if replaced:
            store.delete(replaced)

    def rotate(self, newest: int, limit: int, best: str | None, started: Sequence[int]) -> None:
        """Leave `limit` whole folders, among them `newest` and the one named `best`.

        `started` are this run's steps, and may grow meanwhile. Those after `newest` do not count
        yet. As in transformers, whatever another run saved counts as older.
        """
        with self._rotating:
            for step in self._surplus(newest, limit, best, started):
                self._files.sizes.pop(step, None)
                _delete(self._steps.store(), f"{PREFIX}{step}")

    def _surplus(
        self, newest: int, limit: int, best: str | None, started: Sequence[int]
    ) -> list[int]:
        present = self.numbers()
        others = [step for step in present if step not in started]
        own = [step for step in started[: started.index(newest) + 1] if step in present]
        statuses = {step: self.status(step) for step in (*others, *own)}
        whole = [step for step, status in statuses.items() if status == "whole"]
        if newest not in whole:
            return []
        doomed = [step for step in whole if step != newest and f"{PREFIX}{step}" != best]
        del doomed[max(0, len(whole) - limit) :]
        return doomed + [n for n in others if statuses[n] == "unfinished" and n < newest]


def write_files(store: Store, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        if not holds(store, name, data):
            folder, _, file = name.rpartition("/")
            publish_file(store.child(folder), file, data)


def _list(passed: Mapping[str, Status]) -> str:
    return abridge([f"{name} is {status}" for name, status in passed.items()])


def _has_stock_weights(store: Store) -> bool:
    """Adapters that are not named "default" lie a level down."""
    names = store.list()
    is_here = any(fnmatch(name, pattern) for name in names for pattern in _STOCK_WEIGHTS)
    return is_here or any(store.size(f"{name}/adapter_model.safetensors") for name in names)


def _is_finished_by_stock(store: Store) -> bool:
    """It writes the Trainer's state last."""
    if not (store.size(TRAINER_STATE_NAME) and _has_stock_weights(store)):
        return False
    try:
        json.loads(store.read_bytes(TRAINER_STATE_NAME))
    except ValueError:
        return False
    return store.size(_JIT_MARK) is None


def _delete(root: Store, name: str) -> None:
    """What marks the folder as whole goes first, so that a crash leaves it unfinished."""
    if pending_saves(root.child(name)) or is_protected(root, name):
        return
    delete_saves(root, name)  # Of a link, only the link.
    root.child(name).delete_file(TRAINER_STATE_NAME)
    root.delete(name)
