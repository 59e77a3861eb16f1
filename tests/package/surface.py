"""Lists the public names, flags, routes and metrics that the user docs show.

`python -m tests.package.surface` rewrites surface.txt.
"""

import argparse
import dataclasses
import inspect
import re
import tempfile
import typing
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import outrider
from outrider.api.config import Config
from outrider.cli.options.parser import build_parser
from outrider.cli.settings import own
from outrider.server.settings import ServerSettings
from tests.cluster.rig import fleet_of
from tests.support.checkpoints import write_folder
from tests.support.running import client_of

ROOT = Path(__file__).resolve().parents[2]
LISTING = Path(__file__).with_name("surface.txt")
INDENT = "    "
_PREFACE = """\
# What the user docs show of Outrider. All else is private, and may change at any time.
# The guides for vLLM and llama.cpp list the flags that are taken from them.
# To rewrite this file: python -m tests.package.surface
"""
_CONTRIBUTOR_DOCS = ("architecture.md", "contributing.md")
_LONGEST_DEFAULT = 60
# Users construct these, so their defaults are public. Of other dataclasses they only read fields.
_INPUTS = (outrider.SamplingParams, outrider.PlannerControls, Config, ServerSettings)


def listing(model):
    """Return the text of surface.txt. Any model will do, to start a server with."""
    with client_of(model, draft=str(model), speculation="fixed") as http:
        parts = {
            "Python": _python(),
            "Commands": _command(build_parser(), "outrider"),
            "Settings: each is also a key of the config file, and a variable": _settings(),
            "Other variables": _other_variables(),
            "Arguments of the Ray Serve application": [*_fields(Config), *_fields(ServerSettings)],
            "Routes, and the fields of their requests": list(_routes(http)),
            "Metrics": _metrics(http),
        }
    texts = ("\n".join([title, *_indented(lines), ""]) for title, lines in parts.items())
    return "\n".join([_PREFACE, *texts])


def _indented(lines):
    return (INDENT + line for line in lines)


def _shown_words():
    """Return the words of the user docs, and of surface.txt so that no edit of a page unpins."""
    pages = [page for page in ROOT.glob("docs/**/*.md") if page.name not in _CONTRIBUTOR_DOCS]
    texts = (file.read_text() for file in (ROOT / "README.md", LISTING, *pages))
    return set(re.findall(r"\w+", "\n".join(texts)))


def _python():
    for name in sorted(outrider.__all__):
        value = getattr(outrider, name)
        if inspect.isfunction(value):
            yield _call(name, value)
        elif issubclass(value, Exception):
            yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
        else:
            yield f"class {name}"
            yield from _indented(_members(value))


def _members(kind):
    if dataclasses.is_dataclass(kind):
        yield from _fields(kind)
    elif kind is outrider.LLM:  # too many keywords for one line
        yield "__init__"
        yield from _indented(_parameters(kind.__init__))
    for name in dir(kind):
        if not name.startswith("_"):
            value = inspect.getattr_static(kind, name)
            if isinstance(value, property):
                yield name
            elif inspect.isfunction(value):
                yield _call(name, value)


def _fields(kind):
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        yield field.name + (_default(default) if kind in _INPUTS else "")


def _call(name, function):
    keyword = "async def" if inspect.iscoroutinefunction(function) else "def"
    return f"{keyword} {name}({', '.join(_parameters(function))})"


def _parameters(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = typing.get_args(typing.get_type_hints(function)[name])
            yield from typing.get_type_hints(options)
        elif name != "self" and not name.startswith("_"):
            yield name + _default(parameter.default)


def _default(value, unless=(dataclasses.MISSING, inspect.Parameter.empty)):
    if any(value is each for each in unless):
        return ""
    return f"={value!r}" if len(repr(value)) <= _LONGEST_DEFAULT else "=..."


def _command(parser, name):
    yield name
    for action in sorted(parser._actions, key=lambda action: action.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for word, command in sorted(action.choices.items()):
                yield from _indented(_command(command, word))
        elif not action.option_strings:
            yield INDENT + (f"[{action.metavar}]" if action.nargs == "?" else action.metavar)
        elif not action.dest.startswith(("_", "help")):  # the settings have their own part
            default = _default(action.default, unless=[None, argparse.SUPPRESS])
            yield INDENT + " ".join(action.option_strings) + default


def _settings():
    of_models = {each.name for group in own.MODEL_GROUPS.values() for each in group}
    groups = defaultdict(list)
    for name, setting in sorted(own.SETTINGS.items()):
        flag, variable = own.FLAGS[name].spellings
        usage = flag if setting.metavar else f"--[no-]{name}"
        choices = f" {setting.metavar}" if (setting.metavar or "").startswith("{") else ""
        line = f"{usage}{_default(setting.default, unless=[None])}{choices}  ({variable})"
        groups["For every command with a model" if name in of_models else "For serve"].append(line)
    for title, lines in sorted(groups.items()):
        yield title
        yield from _indented(lines)


def _other_variables():
    sources = (file.read_text() for file in Path(outrider.__file__).parent.rglob("*.py"))
    read = re.findall(r'environ\.get\("(OUTRIDER_\w+)"', "".join(sources))
    return [f"${name}" for name in sorted(_shown_words().intersection(read))]


def _routes(http):
    specification, shown = http.get("/openapi.json").json(), _shown_words()
    routes = {f"GET {path}": set() for path in ("/", "/openapi.json") if http.get(path).is_success}
    for path, operations in specification["paths"].items():
        for method, operation in operations.items():
            routes[f"{method.upper()} {path}"] = _body_fields(operation, specification) & shown
    common = set.intersection(*(fields for fields in routes.values() if "max_tokens" in fields))
    yield "Every route that generates"
    yield from _indented(sorted(common))
    for route, fields in sorted(routes.items()):
        yield route + ("  (generates)" if fields >= common else "")
        yield from _indented(sorted(fields - common if fields >= common else fields))


def _body_fields(operation, specification):
    if "requestBody" not in operation:
        return set()
    reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    return set(specification["components"]["schemas"][reference.split("/")[-1]]["properties"])


def _metrics(http):
    for speculation in ("auto", "off"):  # since some have no labels until they count
        body = {"prompt": "the", "temperature": 0, "ignore_eos": True, "max_tokens": 24}
        http.post("/v1/completions", json=body | {"speculation": speculation})
    with fleet_of([http.service]) as ingress:
        lines = _metric_lines(ingress) | _metric_lines(http)
    return sorted(lines.values())


def _metric_lines(http):
    lines = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        labels = sorted({label for each in family.samples for label in each.labels} - {"le"})
        name = f"{family.name}_total" if family.type == "counter" else family.name
        if not (name.startswith("process_") or name.endswith("_created")):  # the library's own
            lines[name] = f"{name}{{{','.join(labels)}}}: {family.type}"
    return lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        LISTING.write_text(listing(write_folder(Path(folder))))
