"""Runs an engine on a thread of its own, which sleeps while there is nothing to do."""

import copy
import logging
import os
import sys
import threading
from collections.abc import Iterable

from outrider.api.errors import EngineClosedError, EngineError, first_line, starting_threads
from outrider.engine.engine import Engine
from outrider.sequence.sequence import Sequence
from outrider.system.turns import Turns

logger = logging.getLogger(__name__)

# After each pass the engine needs the GIL back, and Python's default wait is a whole draft pass.
_SWITCH_INTERVAL_SECONDS = 0.0005


class EngineLoop:
    def __init__(self, engine: Engine, turns: Turns | None = None) -> None:
        self.engine, self._turns = engine, turns or Turns()
        self._process = os.getpid()
        self._arrivals: list[Sequence] = []
        self._end: EngineError | None = None  # Each caller gets a copy, for its own traceback.
        self._changed = threading.Condition()
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_SECONDS))
        self._thread = threading.Thread(target=self._run, name="outrider-engine", daemon=True)
        with starting_threads():
            self._thread.start()

    @property
    def alive(self) -> bool:
        return self._end is None

    def submit(self, submission: Iterable[Sequence]) -> None:
        """Start the sequences. The listener hears each one end or fail, unless it is cancelled."""
        if os.getpid() != self._process:
            raise EngineError("a model's threads do not survive a fork: load it in this process")
        with self._changed:
            if isinstance(self._end, EngineClosedError):
                raise EngineClosedError("the model has been closed")
            if self._end:
                raise copy.copy(self._end)
            self._arrivals += submission
            self._changed.notify()

    def close(self) -> None:
        if os.getpid() != self._process:  # A fork has no thread, and its lock may be held.
            return
        self._stop(EngineClosedError("the model was shut down before the reply was finished"))
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            try:
                while self._wait_for_work():
                    self._take_a_turn()
            finally:  # Tokens that are committed come before the error that ends their reply.
                self.engine.finish_last_step()
        except Exception as error:
            logger.exception("The engine failed")
            self._stop(EngineError(f"the engine failed: {first_line(error)}"))
        assert self._end
        scheduler = self.engine.scheduler
        for sequence in (*scheduler.running, *scheduler.waiting, *self._arrivals):
            sequence.listener(copy.copy(self._end))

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

    def _stop(self, reason: EngineError) -> None:
        with self._changed:
            self._end = self._end or reason
            self._changed.notify()
