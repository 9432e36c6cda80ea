"""The background saves of one call of `train`, and what follows their commits."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..api.writer import SaveQueue
from ..background.pending import pending
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..reporting import log
from ..runtime import runtime
from .output_dir import OutputDir


class Saves:
    """All ranks make the same calls. The first tidies up after each commit, in the background."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root, self._options = root, {**options, "async_sharded_save": True}
        self._timeout = options["timeout"]
        self.folders = OutputDir(root, self._timeout)
        self._queue = SaveQueue(self, self._options.pop("persistent", True), timeout=self._timeout)
        self._started: list[int] = []  # In the order of their saves.
        self._replaced: str | None = None
        self._follow_up: threading.Thread | None = None

    def begin(self, step: int) -> None:
        """Before anything is written into the step's folder."""
        if step in self._started:
            self.wait()
            self._started.remove(step)
        self._started.append(step)
        with CollectiveCall(None, f"begin {self.folders.location(step)}", self._timeout) as call:
            make = partial(self.folders.make_folder, step)
            self._replaced = call.run_on_first("making the checkpoint's folder", make)

    def start(
        self,
        step: int,
        state: Mapping[str, Any],
        about: object,
        files: Mapping[str, bytes],
        limit: int | None,
        best: str | None,
    ) -> None:
        """`files` go beside the checkpoint. Rotation leaves `limit` folders, `best` among them."""
        replaced = self._replaced

        def tidy() -> None:
            try:
                self.folders.complete(step, files, replaced)
                if limit and limit > 0:
                    self.folders.rotate(step, limit, best, self._started)
            except CheckpointingException as error:
                log.error(
                    "Step %d is saved, but the files around it are not in order: %s", step, error
                )

        def committed() -> None:
            self._follow_up = pending().follow_up(tidy, after=self._follow_up)

        options = {**self._options, "content_metadata": about}
        internal = {"auto_commit": True, "on_commit": committed}
        with runtime.uninterrupted():
            self._queue.make_room(options)
            self._queue.save(state, self.folders.location(step), internal, options)

    def poll(self) -> None:
        """Raises the failure of a save that is over."""
        self._queue.maybe_finalize_async_calls()

    def wait(self) -> None:
        """Until every folder is complete and rotation is over, as all ranks then see."""
        self._queue.finalize_all_but(0)
        with CollectiveCall(None, f"finish {self.root}", self._timeout) as call:
            call.run_on_all("completing the checkpoints", self._join)

    def close(self, error: BaseException | None) -> None:
        """After an `error`, this rank may be the only one to stop."""
        try:
            self._queue.__exit__(None, error, None)
        finally:
            self._join()

    def _join(self) -> None:
        pending().await_clean_ups()
        if self._follow_up:
            self._follow_up.join()
