"""The state that all routes share: the settings, the queue, and the engine once it has loaded."""

import time

from starlette.exceptions import HTTPException

from outrider.frontend.frontend import Frontend
from outrider.server.dialects.store import ResponseStore
from outrider.server.engines import EngineClient, LocalEngine
from outrider.server.http.admission import Admission, Uploads
from outrider.server.settings import ServerSettings
from outrider.service.service import Service


class AppState:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.admission, self.uploads = Admission(), Uploads()
        self.responses = ResponseStore()
        self.started_at = int(time.time())
        self.draining = False
        self._engine: EngineClient | None = None

    def open(self, source: Service | EngineClient) -> None:
        """Start to take requests. Until then, the routes answer 503."""
        self._engine = LocalEngine(source) if isinstance(source, Service) else source

    @property
    def engine(self) -> EngineClient:
        if self._engine is None:
            raise HTTPException(503, "Loading model")  # llama.cpp's words, which clients look for
        return self._engine

    @property
    def frontend(self) -> Frontend:
        return self.engine.frontend

    def require_open(self) -> EngineClient:
        if self.draining:
            raise HTTPException(503, "the server is shutting down")
        return self.engine
