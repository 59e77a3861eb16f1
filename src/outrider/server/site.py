"""What the routes share: the settings, and the model once it has loaded."""

import time
from contextlib import AbstractContextManager

from starlette.exceptions import HTTPException

from outrider.server.admission import Admission, Place
from outrider.server.metrics import Metrics
from outrider.server.settings import ServerSettings
from outrider.service.service import Service


class Site:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.admission = Admission()
        self.started_at = int(time.time())
        self.draining = False
        self._loaded: tuple[Service, Metrics] | None = None

    def open(self, service: Service) -> None:
        self._loaded = service, Metrics(service)

    @property
    def service(self) -> Service:
        return self._require_loaded()[0]

    @property
    def metrics(self) -> Metrics:
        return self._require_loaded()[1]

    def require_open(self) -> Service:
        if self.draining:
            raise HTTPException(503, "the server is shutting down")
        return self.service

    def place(self) -> AbstractContextManager[Place]:
        running = self.require_open().model.config.max_running_requests
        return self.admission.place(running + self.settings.max_queued_requests)

    def _require_loaded(self) -> tuple[Service, Metrics]:
        if self._loaded is None:
            raise HTTPException(503, "Loading model")
        return self._loaded
