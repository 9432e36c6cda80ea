"""Tells each save of a run what this rank wrote for the one before."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import checked_int
from ..saving.rank_write import EarlierWrite, WriteReceipt


class Reuser:
    def __init__(self, rewrite_every: int | None) -> None:
        self._every = rewrite_every
        if rewrite_every is not None:
            self._every = checked_int("rewrite_every_steps", rewrite_every)
        self.latest = EarlierWrite()
        self._rewritten_at = 0

    def for_step(self, step: int) -> StepReuse:
        return StepReuse(self, step)

    def earlier_than(self, step: int) -> EarlierWrite:
        is_time = self._every and not 0 <= step - self._rewritten_at < self._every
        if is_time or not self.latest.folder:
            # Until this save is written, the next one is to write all anew in its place.
            self.latest, self._rewritten_at = EarlierWrite(), step
        return self.latest


@dataclass(frozen=True)
class StepReuse:
    run: Reuser
    step: int

    def earlier(self) -> EarlierWrite:
        return self.run.earlier_than(self.step)

    def note(self, folder: str, receipt: WriteReceipt | bytes) -> None:
        self.run.latest = EarlierWrite(f"step-{self.step}/{folder}", receipt)
