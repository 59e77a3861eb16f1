"""The life of the thread on which a model runs: its start, its failure and its end."""

import copy
import logging
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from outrider.api.errors import EngineClosedError, EngineError, first_line, starting_threads

logger = logging.getLogger(__name__)

# After each pass the thread needs the GIL back, and Python's default wait is a whole draft pass.
_SWITCH_INTERVAL_SECONDS = 0.0005


class ModelThread(ABC):
    """It starts at once, so a subclass calls `__init__` last. `_changed` guards submitted work."""

    def __init__(self, name: str) -> None:
        self._process = os.getpid()
        self._end: EngineError | None = None  # Each caller gets a copy, for its own traceback.
        self._changed = threading.Condition()
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_SECONDS))
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        with starting_threads():
            self._thread.start()

    @property
    def alive(self) -> bool:
        return self._end is None

    def close(self) -> None:
        if os.getpid() != self._process:  # A fork has no thread, and its lock may be held.
            return
        self._stop(EngineClosedError("the model was shut down before the reply was finished"))
        if self._thread is not threading.current_thread():
            self._thread.join()

    @abstractmethod
    def _work(self) -> None:
        """Do what is submitted, for as long as the thread is `alive`."""

    @abstractmethod
    def _fail_the_rest(self, reason: EngineError) -> None:
        """Give a copy of the reason to all who still wait."""

    @contextmanager
    def _submitting(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise EngineError("a model's threads do not survive a fork: load it in this process")
        with self._changed:
            if isinstance(self._end, EngineClosedError):
                raise EngineClosedError("the model has been closed")
            if self._end:
                raise copy.copy(self._end)
            yield
            self._changed.notify()

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            logger.exception("The engine failed")
            self._stop(EngineError(f"the engine failed: {first_line(error)}"))
        assert self._end
        self._fail_the_rest(self._end)

    def _stop(self, reason: EngineError) -> None:
        with self._changed:
            self._end = self._end or reason
            self._changed.notify()
