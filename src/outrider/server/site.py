"""What the routes share: the settings, and the model once it has loaded."""

import time
from contextlib import AbstractContextManager

from fastapi import Request
from starlette.exceptions import HTTPException

from outrider.frontend.frontend import Frontend
from outrider.server.admission import Admission, AdmissionSlot
from outrider.server.cross_site import CrossSiteGuard
from outrider.server.engines import Engines, LocalEngine
from outrider.server.settings import ServerSettings
from outrider.server.uploads import Uploads
from outrider.service.service import Service

# What a parsed body takes beyond its text.
_BYTES_PER_VALUE, _MOST_GROWTH = 64, 32 << 20


class Site:
    def __init__(self, settings: ServerSettings, loopback_port: int | None = None) -> None:
        """`loopback_port` is the port that it listens on, if only this machine can reach that."""
        self.settings = settings
        loopback = (settings.host, loopback_port) if loopback_port else None
        self.guard = CrossSiteGuard(settings.allowed_origins, loopback)
        self.admission, self._uploads = Admission(), Uploads()
        self.started_at = int(time.time())
        self.draining = False
        self._engines: Engines | None = None

    def open(self, source: Service | Engines) -> None:
        self._engines = LocalEngine(source) if isinstance(source, Service) else source

    @property
    def engines(self) -> Engines:
        if self._engines is None:
            raise HTTPException(503, "Loading model")
        return self._engines

    @property
    def local_engine(self) -> LocalEngine | None:
        return self._engines if isinstance(self._engines, LocalEngine) else None

    @property
    def frontend(self) -> Frontend:
        return self.engines.frontend

    def require_open(self) -> Engines:
        if self.draining:
            raise HTTPException(503, "the server is shutting down")
        return self.engines

    def place(self) -> AbstractContextManager[AdmissionSlot]:
        return self.admission.place(self.require_open().places + self.settings.max_queued_requests)

    async def receive(self, request: Request, place: AdmissionSlot) -> bytes:
        data = await self._uploads.receive(request)
        place.hold_body(len(data) + min(_BYTES_PER_VALUE * data.count(b","), _MOST_GROWTH))
        return data
