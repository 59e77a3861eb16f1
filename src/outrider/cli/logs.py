"""Writes logs as JSON lines, for collectors that take nothing else."""

import io
import json
import logging
import sys
from datetime import UTC, datetime


def log_as_json() -> None:
    """Format log records as JSON, and turn all that is printed to standard error into records."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.stderr = _LinesAsRecords()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        } | getattr(record, "fields", {})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _LinesAsRecords(io.TextIOBase):
    def __init__(self) -> None:
        self._logger = logging.getLogger("outrider.status")
        self._logger.setLevel(logging.INFO)
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).replace("\r", "\n").split("\n")
        for line in filter(str.strip, lines):
            self._logger.log(
                logging.ERROR if line.startswith("error:") else logging.INFO, "%s", line
            )
        return len(text)
