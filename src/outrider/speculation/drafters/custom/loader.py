"""Finds and builds a user's drafter from an object, a class or a name."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from outrider.api.errors import ConfigError
from outrider.speculation.drafters.custom.failures import describe, one_line


def load_drafter(spec: object) -> object:
    """Return a drafter given as itself, a class or factory, `module:Name` or `file.py:Name`."""
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    refusal = f"cannot load the drafter {one_line(str(name))!r}"
    drafter = _find(spec, refusal) if isinstance(spec, str) else spec
    if inspect.isclass(drafter) or (callable(drafter) and not hasattr(drafter, "propose")):
        with _running_users_code(f"{refusal}: calling it without arguments"):
            drafter = drafter()
    if not callable(getattr(drafter, "propose", None)):
        kind = one_line(type(drafter).__name__)
        raise ConfigError(f"{refusal}: an object of type {kind} has no method propose(request)")
    for method in ("propose", "setup", "release"):
        if inspect.iscoroutinefunction(getattr(drafter, method, None)):
            raise ConfigError(f"{refusal}: its {method} must not be async")
    return drafter


def _find(spec: str, refusal: str) -> object:
    source, _, attributes = spec.rpartition(":")
    if not source or not attributes:
        raise ConfigError(f"{refusal}: write it as module:Class or path/to/file.py:Class")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a long name)
        raise ConfigError(f"{refusal}: there is no such file")
    with _running_users_code(f"{refusal}: importing it"):
        _make_importable(Path.cwd())
        found: object = _import_file(path) if is_file else importlib.import_module(source)
    # Naming the file shows when an installed module has hidden the user's own.
    place = getattr(found, "__file__", None) or source
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise ConfigError(f"{refusal}: {one_line(place)} has no {one_line(attributes)}")
        found = getattr(found, attribute)
    return found


def _import_file(path: Path) -> ModuleType:
    _make_importable(path.resolve().parent)
    spec = importlib.util.spec_from_file_location(f"_outrider_drafter_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    """Put a folder last on the path, so that a stray file in it cannot shadow a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextmanager
def _running_users_code(action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{action} raised {describe(error)}") from error
