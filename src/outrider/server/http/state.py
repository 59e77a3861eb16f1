"""The state that all routes share: the settings, the queue, and the models once they are ready."""

import time

from starlette.exceptions import HTTPException

from outrider.server.dialects.store import ResponseStore
from outrider.server.engines import LocalEngine
from outrider.server.http.admission import Admission, Uploads
from outrider.server.models.base import Models
from outrider.server.models.lone import LoneModel
from outrider.server.models.slot import Served
from outrider.server.settings import ServerSettings
from outrider.service.service import Service


class AppState:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.admission, self.uploads = Admission(), Uploads()
        self.responses = ResponseStore()
        self.started_at = int(time.time())
        self.draining = False
        self._models: Models | None = None

    def open(self, source: Models | Service | Served) -> None:
        """Start to take requests. Until then, the routes answer 503."""
        source = LocalEngine(source) if isinstance(source, Service) else source
        self._models = source if isinstance(source, Models) else LoneModel(source)

    @property
    def models(self) -> Models:
        if self._models is None:
            raise HTTPException(503, "Loading model")  # llama.cpp's words, which clients look for
        return self._models

    def require_open(self) -> Models:
        if self.draining:
            raise HTTPException(503, "the server is shutting down")
        return self.models
