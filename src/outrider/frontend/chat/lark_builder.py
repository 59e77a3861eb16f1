"""Builds a reply's Lark grammar, to which the reasoning parser and the tool parser add rules."""

from collections.abc import Sequence

from outrider.api.errors import RequestError
from outrider.structured_output.source import MAX_GRAMMAR_BYTES, Structure, literal

# llguidance records the items that a rule has seen in 64 bits.
MAX_IN_ANY_ORDER = 64


class LarkBuilder:
    """Collects the lines of a Lark grammar and its embedded parts. `ANY_TEXT` is predefined."""

    def __init__(self) -> None:
        self.lines = ["ANY_TEXT: /(?s:.*)/"]
        self.parts: dict[Structure, str] = {}
        self._schema_bytes = self._rule_bytes = 0

    def add(self, name: str, *alternatives: str) -> None:
        self.lines.append(f"{name}: {' | '.join(alternatives)}")
        self._rule_bytes += len(self.lines[-1])
        _check_size(self._rule_bytes)

    def add_numbered(self, stem: str, body: str) -> str:
        """Add a rule under a new name that begins with `stem`, and return that name."""
        self.add(name := f"{stem}{len(self.lines)}", body)
        return name

    def embed(self, structure: Structure) -> str:
        """Return the name by which rules refer to a grammar that is compiled separately."""
        return "@" + self.parts.setdefault(structure, f"part{len(self.parts)}")

    def embed_for_tool(self, structure: Structure) -> str:
        self._schema_bytes += len(structure.source)
        _check_size(self._schema_bytes)
        return self.embed(structure)

    def in_any_order(self, items: Sequence[str], required: int, separator: str) -> str:
        """Return a rule that takes each item at most once, and the first `required` exactly once.

        More than `MAX_IN_ANY_ORDER` items keep their order, and must have no separator.
        """
        if not items or len(items) > MAX_IN_ANY_ORDER:
            return " ".join(f"({item}){'?' * (i >= required)}" for i, item in enumerate(items))
        one, rest = f"one{len(self.lines)}", f"rest{len(self.lines)}"
        each = (f"{x} {rest}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(items))
        more = f"{literal(separator) if separator else ''} {one}::_"
        self.add(f"{one}::_ ", *each)
        self.add(
            f"{rest}::_ ",
            f'"" %if is_ones([0:{required}])' if required else '""',
            f"{more} %if not(is_ones([0:{len(items)}]))",
        )
        return f"({one}::0x0){'' if required else '?'}"


def _check_size(size: int) -> None:
    """Refuse a grammar while it grows, since parameters can multiply a schema that they share."""
    if size > MAX_GRAMMAR_BYTES:
        limit = f"the limit of {MAX_GRAMMAR_BYTES >> 20} MiB"
        raise RequestError(f"the schemas of the tools are over {limit}", "tools")


def token(index: int) -> str:
    """Return the Lark terminal that matches the token with this id."""
    return f"<[{index}]>"
