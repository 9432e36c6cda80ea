"""A manager's saves to its root, and what follows their commits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..api.arguments import checked_metrics
from ..api.writer import SaveQueue
from ..background.pending import pending
from ..distributed.polling import Question
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, abridge
from ..reporting import issue_warnings
from ..runtime import runtime
from .failures import Failures
from .housekeeping import Housekeeping
from .resuming import Resumption
from .retention import Retention
from .reuse import Reuser
from .rollback import roll_back
from .run_folder import RunFolder


class DurableTier:
    def __init__(
        self,
        folder: RunFolder,
        queue: SaveQueue,
        begin: Callable[..., CollectiveCall],
        failures: Failures,
        retention: Retention,
        on_commit: Callable[[int, str], object] | None,
        reuser: Reuser | None,
    ) -> None:
        self.folder = folder
        self.housekeeping = Housekeeping(folder._steps, retention, on_commit)
        self._queue, self._begin, self._failures, self._reuser = queue, begin, failures, reuser
        self._hears_of_callbacks = False  # Whether the first rank has `on_commit`.
        # Of the step last saved or restored, which keeps its place among the best if saved again.
        self._latest_metrics: dict[int, Mapping[str, float]] = {}
        self._unseen_metric = retention.best_metric

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        internal: Mapping[str, Any],
        options: Mapping[str, Any],
        stop: bool,
    ) -> bool:
        """False if it failed, and training goes on."""
        housekeeping, continues = self.housekeeping, self._failures.continues
        if options["metrics"] is None:
            options = {**options, "metrics": self._latest_metrics.get(step)}
        finalize = partial(self._finalize, tolerant=continues or stop)
        finalize(partial(self._queue.make_room, options))
        housekeeping.begin(step)
        internal = {
            **internal,
            "auto_commit": True,
            "on_commit": partial(housekeeping.committed, step),
            "announcement": {"calls": (housekeeping.has_callback, housekeeping.failures[:])},
            "reuse": self._reuser.for_step(step) if self._reuser else None,
        }
        job = None
        with self._failures.noting(tolerant=continues and not stop):
            job = self._queue.save(state, self.folder.location(step), internal, options, finalize)
        if housekeeping.has_callback:
            runtime.review_sigterm()
        if job is None or stop:
            return job is not None
        self._hears_of_callbacks, failures = job.prepared.announcement["calls"]
        self._note_started(step, checked_metrics(options["metrics"]))
        self._report_callbacks(failures)
        return True

    def poll(self, question: Question) -> None:
        self._finalize(partial(self._queue._poll, question), tolerant=self._failures.continues)
        if self.housekeeping.has_callback:
            runtime.review_sigterm()

    def wait(self) -> None:
        continues = self._failures.continues
        self._finalize(partial(self._queue.finalize_all_but, 0), tolerant=continues)
        pending().await_clean_ups()
        self.housekeeping.wait()
        if self._hears_of_callbacks:
            with self._failures.noting(tolerant=continues), self._begin() as operation:
                failures = operation.run_on_first(
                    "waiting for on_commit", self.housekeeping.failures.copy
                )
                self._hears_of_callbacks = False
                self._report_callbacks(failures)

    def must_wait_to_close(self) -> bool:
        """Otherwise closing the queue does all that `wait` would."""
        return self._failures.continues or self._hears_of_callbacks

    def rollback(self, step: int, is_local: bool) -> dict[int, str]:
        self._finalize(partial(self._queue.finalize_all_but, 0), tolerant=True)
        self.wait()
        with self._begin(step) as operation:
            work = partial(roll_back, self.folder._steps, step, is_local=is_local)
            moved = operation.run_on_first("rolling back", work)
        self.housekeeping.start_over()
        return moved

    def note_resumption(self, resumption: Resumption, step: int | None) -> None:
        self.housekeeping.unusable.update(resumption.errors)
        if step is not None:
            self.housekeeping.abandoned = {later for later in resumption.finished if later > step}
            metrics = resumption.metrics
            self._latest_metrics = {} if metrics is None else {step: metrics}

    def _note_started(self, step: int, metrics: Mapping[str, float]) -> None:
        self._latest_metrics = {step: metrics}
        if metrics and (name := self._unseen_metric) is not None:
            self._unseen_metric = None
            if name not in metrics:
                problem = f"Step {step} has the metrics {list(metrics)}, but not {name!r}"
                issue_warnings([f"{problem}, so keep_best does not keep it"])

    def _finalize(self, finalize: Callable[[], object], *, tolerant: bool) -> None:
        # A failure takes one save out of the queue.
        for _ in range(self._queue.get_num_unfinalized_calls()):
            with self._failures.noting(tolerant=tolerant):
                finalize()
                return

    def _report_callbacks(self, failures: list[str]) -> None:
        """Of `on_commit`, which all ranks have now heard of."""
        del self.housekeeping.failures[: len(failures)]
        if failures:
            with self._failures.noting(tolerant=self._failures.continues):
                raise CheckpointingException(abridge(failures, separator="\n"))
