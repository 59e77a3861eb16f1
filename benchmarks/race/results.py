"""The one file that holds every figure of docs/performance.md. Each script adds its own part."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from outrider.system.machine import processor_name

DOCS = Path(__file__).resolve().parents[2] / "docs"
FILE = DOCS / "performance.json"
THREADS = 2
TYPES = {"Q4_K_M": 4, "Q8_0": 8}


def load() -> dict[str, Any]:
    return json.loads(FILE.read_text())


def load_own() -> dict[str, Any]:
    """Return the figures so far, which must be from this processor."""
    results = load() if FILE.exists() else {"processor": processor_name()}
    if results["processor"] != processor_name():
        sys.exit(f"error: {FILE} is from another processor; delete it to begin anew")
    return results


def save(part: str, key: str, figures: object) -> None:
    results = load_own()
    results.setdefault(part, {})[key] = figures
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps(rounded, indent=1)
    FILE.write_text(re.sub(r"\[[^][{]*]", lambda row: json.dumps(json.loads(row[0])), text) + "\n")
