"""The operations on the folder of a CheckpointManager."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from dist_ckpt import (
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointTimeoutError,
    Retention,
    RunFolder,
)
from dist_ckpt.distributed.groups import ALONE
from dist_ckpt.storage.location import StorageOptions
from dist_ckpt.training.retention import Pruner
from dist_ckpt.training.rollback import roll_back
from dist_ckpt.training.steps import FileCheck
from dist_ckpt.training.steps import Finding as Finding
from dist_ckpt.training.steps import SavedStep as SavedStep

from .source import Size, piece_size
from .verification import Verification, verify
from .wording import abridge, message_of


class StepVerification(NamedTuple):
    step: int
    found: Verification


class Run:
    def __init__(self, location: str, storage_options: StorageOptions, timeout: float) -> None:
        folder = RunFolder(location, storage_options=storage_options, timeout=timeout)
        self._steps, self._saved = folder._steps, folder.scan()
        self._path = self._steps.store().path
        self._read = partial(
            verify, process_group=ALONE, timeout=timeout, storage_options=storage_options
        )
        if not self._saved:
            others = folder.other_checkpoints()
            raise CheckpointNotFoundError(
                f"{self._path()} holds no step-<n> folders of a CheckpointManager"
                + (f"; use inspect for {abridge(others, 3)}" if others else "")
            )

    def list_steps(self) -> tuple[list[Finding], int | None]:
        """All steps, and the number of the newest whose save was finished."""
        found = list(filter(None, (FileCheck(self._steps)(saved.step) for saved in self._saved)))
        finished = (own.saved.step for own in found if own.saved.status != "unfinished")
        return found, max(finished, default=None)

    def verify_all(self, memory: Size, **options: Any) -> list[StepVerification]:
        """Each finished step that is not pruned meanwhile. `options` are those of `verify`."""
        piece_size(memory, self._steps.root)  # A bad one is no fault of a step.
        options["memory"] = memory
        steps = [saved.step for saved in self._saved if saved.status != "unfinished"]
        results = [StepVerification(n, own) for n in steps if (own := self._verify(n, **options))]
        if not results:
            raise CheckpointNotFoundError(f"{self._path()} holds no step whose save was finished")
        return results

    def prune(
        self, dry_run: bool, read_bytes: bool, **rules: Any
    ) -> tuple[list[SavedStep], list[SavedStep]]:
        """The steps that go, and those that stay. `rules` are those of `Retention`."""
        if (rules["keep_best"] is None) != (rules["best_metric"] is None):
            raise CheckpointingException("--keep-best and --best-metric go together")
        retention = Retention(**rules)
        if retention == Retention(best_mode=retention.best_mode):
            raise CheckpointingException(
                "Say what to keep: --keep-last, --keep-every or --keep-best"
            )
        metrics = sorted({name for saved in self._saved for name in saved.metrics})
        if retention.best_metric not in (None, *metrics):
            raise CheckpointingException(
                f"No checkpoint has the metric {retention.best_metric!r}, so none would be kept as "
                f"the best; they have {abridge(metrics) or 'no metrics'}"
            )
        pruner = Pruner(self._steps, retention, self._damage if read_bytes else lambda _: "")
        deleted = pruner.prune(dry_run=dry_run)
        if pruner.failures:
            raise pruner.failures[0]
        gone = {saved.step for saved in deleted}
        kept = [pruner.troubled.get(s.step, s) for s in self._saved if s.step not in gone]
        return deleted, kept

    def roll_back(self, step: int) -> dict[int, str]:
        return roll_back(self._steps, step)

    def _damage(self, step: int) -> str:
        found = self._verify(step)
        return "It is gone" if found is None else abridge(found.problems, 1)

    def _verify(self, step: int, **options: Any) -> Verification | None:
        try:
            return self._read(self._steps.location(step), **options)
        except CheckpointNotFoundError:
            return None
        except CheckpointTimeoutError:
            raise
        except CheckpointingException as error:
            return Verification(self._path(f"step-{step}"), 0, 0, 0, [message_of(error)], [], [])
