"""Lists what users may rely on. `python -m tests.package.surface` writes surface.txt anew."""

import argparse
import dataclasses
import inspect
import re
import tempfile
import types
import typing
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import outrider
from outrider.cli.options.parser import build_parser
from outrider.cli.settings import own
from outrider.cluster.metrics import merged_metrics
from outrider.server.app import POST_ROUTES, create_app
from outrider.server.settings import ServerSettings
from outrider.server.site import Site
from tests.support.checkpoints import write_folder
from tests.support.running import client_of

LISTING = Path(__file__).with_name("surface.txt")
INDENT = "    "
_PREFACE = """\
# Outrider's public surface. All else is private, and may change at any time.
# The guides for vLLM and llama.cpp list the flags that are taken from them.
# To write this anew: python -m tests.package.surface
"""
_LONGEST_DEFAULT = 60
_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")


def listing(model):
    """`model` is any model's folder. Only a running server tells its metrics."""
    parts = {
        "Python": _python(),
        "Commands": _command(build_parser(), "outrider"),
        "Settings: each is also a key of the config file": _settings(),
        "Other variables": _other_variables(),
        "Routes, and the fields of their requests": _routes(),
        "Metrics": _metrics(model),
    }
    texts = ("\n".join([title, *_indented(lines), ""]) for title, lines in parts.items())
    return "\n".join([_PREFACE, *texts])


def _indented(lines):
    return (INDENT + line for line in lines)


def _python():
    for name in sorted(outrider.__all__):
        value = getattr(outrider, name)
        yield from _class(name, value) if inspect.isclass(value) else _function(name, value)


def _class(name, kind):
    if bases := ", ".join(base.__name__ for base in kind.__bases__ if base is not object):
        name = f"{name}({bases})"
    if is_data := dataclasses.is_dataclass(kind):
        yield (
            f"frozen dataclass {name}" if kind.__dataclass_params__.frozen else f"dataclass {name}"
        )
        yield from _indented(_fields(kind))
    else:
        yield f"class {name}"
    own_kinds = [each for each in kind.__mro__ if each.__module__.startswith("outrider.")]
    for member in sorted({member for each in own_kinds for member in vars(each)}):
        value = inspect.getattr_static(kind, member)
        if member.startswith("_") and (is_data or member not in _SPECIAL_METHODS):
            continue
        if isinstance(value, property):
            yield f"{INDENT}property {member}: {_type(typing.get_type_hints(value.fget)['return'])}"
        elif inspect.isroutine(value) and value.__module__ != "typing":
            yield from _indented(_function(member, getattr(kind, member)))


def _fields(kind):
    hints = typing.get_type_hints(kind)
    for place, field in enumerate(dataclasses.fields(kind), 1):
        default = field.default_factory() if callable(field.default_factory) else field.default
        line = f"{field.name}: {_type(hints[field.name])}{_default(default)}"
        yield line if field.kw_only else f"{line}  (position {place})"


def _function(name, function):
    hints = typing.get_type_hints(function)
    keyword = "async def" if inspect.iscoroutinefunction(function) else "def"
    yield f"{keyword} {name} -> {_type(hints['return'])}"
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in parameters if each.name != "self"), 1):
        hint = hints[each.name]
        if typing.get_origin(hint) is typing.Unpack:
            options = typing.get_type_hints(*typing.get_args(hint))
            yield from (f"{INDENT}{key}: {_type(kind)} = ..." for key, kind in options.items())
        elif not each.name.startswith("_"):
            note = "" if each.kind is each.KEYWORD_ONLY else f"  (position {place})"
            yield f"{INDENT}{each.name}: {_type(hint)}{_default(each.default)}{note}"


def _type(hint):
    """Spelled alike by every Python and NumPy, and with aliases opened."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_type, arguments))
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin and origin.__module__.startswith("numpy"):
        return "NDArray"
    if origin:
        return f"{origin.__name__}[{', '.join(map(_type, arguments))}]"
    if isinstance(hint, list):
        return f"[{', '.join(map(_type, hint))}]"
    return {...: "...", type(None): "None", None: "None"}.get(hint) or hint.__name__


def _default(value, unless=(dataclasses.MISSING, inspect.Parameter.empty)):
    if any(value is each for each in unless):
        return ""
    return f" = {value!r}" if len(repr(value)) <= _LONGEST_DEFAULT else " = ..."


def _command(parser, name):
    yield name
    for action in sorted(parser._actions, key=lambda action: action.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for word, command in sorted(action.choices.items()):
                yield from _indented(_command(command, word))
        elif not action.option_strings:
            yield INDENT + (f"[{action.metavar}]" if action.nargs == "?" else action.metavar)
        elif action.dest not in ("_", "help"):  # the settings have their own part
            choices = action.choices and f"{{{','.join(action.choices)}}}"
            words = [*action.option_strings, choices or action.metavar]
            default = _default(action.default, unless=[None, argparse.SUPPRESS])
            yield INDENT + " ".join(filter(None, words)) + default


def _settings():
    of_models = {each.name for group in own.MODEL_GROUPS.values() for each in group}
    groups = defaultdict(list)
    for name, setting in sorted(own.SETTINGS.items()):
        flag, variable = own.FLAGS[name].spellings
        usage = f"{flag} {setting.metavar}" if setting.metavar else f"--[no-]{name}"
        line = f"{usage}{_default(setting.default, unless=[None])}  ({variable})"
        groups["For every command with a model" if name in of_models else "For serve"].append(line)
    for title, lines in sorted(groups.items()):
        yield title
        yield from _indented(lines)


def _other_variables():
    sources = (file.read_text() for file in Path(outrider.__file__).parent.rglob("*.py"))
    read = re.findall(r'environ\.get\("(OUTRIDER_\w+)"', "".join(sources))
    return sorted({f"${name}" for name in read})


def _routes():
    routes = create_app(Site(ServerSettings()))._app.routes
    first_paths = {}
    for path, method in sorted((each.path, method) for each in routes for method in each.methods):
        if path.startswith("/page/"):  # the page's own, which change with it
            continue
        yield f"{method} {path}"
        if shape := POST_ROUTES.get(path):
            first = first_paths.setdefault(shape, path)
            yield from _indented(_request_fields(shape) if first == path else [f"as {first}"])


def _request_fields(shape):
    for name, field in sorted(shape.model_fields.items()):
        alias = field.validation_alias or name
        names = " or ".join(map(str, getattr(alias, "choices", [alias])))
        default = field.get_default(call_default_factory=True)
        note = "  (required)" if field.is_required() else _default(default, unless=[None])
        yield names + note


def _metrics(model):
    with client_of(model, draft=str(model), speculation="fixed") as http:
        for speculation in ("auto", "off"):  # since some have no labels until they count
            body = {"prompt": "the", "temperature": 0, "ignore_eos": True, "max_tokens": 24}
            http.post("/v1/completions", json=body | {"speculation": speculation})
        alone = http.get("/metrics").content
    of_replicas = merged_metrics({}, "model", 1, {"resumed": 0})
    lines = set()
    for family in text_string_to_metric_families((alone + of_replicas).decode()):
        labels = sorted({label for each in family.samples for label in each.labels} - {"le"})
        name = f"{family.name}_total" if family.type == "counter" else family.name
        if not (name.startswith("process_") or name.endswith("_created")):  # the library's own
            lines.add(f"{name}{{{','.join(labels)}}}: {family.type}")
    return sorted(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        LISTING.write_text(listing(write_folder(Path(folder))))
