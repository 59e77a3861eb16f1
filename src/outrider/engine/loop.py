"""Runs an engine on a thread of its own, which sleeps while there is nothing to do."""

import copy
from collections.abc import Iterable

from outrider.api.errors import EngineError
from outrider.engine.engine import Engine
from outrider.engine.thread import ModelThread
from outrider.sequence.sequence import Sequence
from outrider.system.turns import Turns


class EngineLoop(ModelThread):
    def __init__(self, engine: Engine, turns: Turns | None = None) -> None:
        self.engine, self._turns = engine, turns or Turns()
        self._arrivals: list[Sequence] = []
        super().__init__("outrider-engine")

    def submit(self, submission: Iterable[Sequence]) -> None:
        """Start the sequences. The listener hears each one end or fail, unless it is cancelled."""
        with self._submitting():
            self._arrivals += submission

    def _work(self) -> None:
        try:
            while self._wait_for_work():
                self._take_a_turn()
        finally:  # Tokens that are committed come before the error that ends their reply.
            self.engine.finish_last_step()

    def _fail_the_rest(self, reason: EngineError) -> None:
        scheduler = self.engine.scheduler
        for sequence in (*scheduler.running, *scheduler.waiting, *self._arrivals):
            sequence.listener(copy.copy(reason))

    def _take_a_turn(self) -> None:
        with self._turns:
            while self._take_arrivals() and not self.engine.scheduler.idle:
                self.engine.step()
                if self._turns.is_over:
                    self.engine.finish_last_step()
                    break

    def _wait_for_work(self) -> bool:
        with self._changed:
            while self.alive and not self._arrivals and self.engine.scheduler.idle:
                self._changed.wait()
            return self.alive

    def _take_arrivals(self) -> bool:
        with self._changed:
            self.engine.add(self._arrivals)
            self._arrivals.clear()
            return self.alive
