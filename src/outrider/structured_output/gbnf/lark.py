"""Writes a GBNF grammar in llguidance's Lark."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from outrider.structured_output.gbnf import rewriting, tree
from outrider.structured_output.gbnf.lexemes import Lexemes
from outrider.structured_output.gbnf.parser import parse
from outrider.structured_output.gbnf.tree import Alternatives, Node, Repeat, RuleRef, Rules
from outrider.structured_output.source import literal
from outrider.structured_output.vocabulary import GrammarVocabulary

# Rules that use each other twice can spell a text of any length.
_MAX_JOINED_LENGTH = 1000


def gbnf_to_lark(
    source: str, vocabulary: GrammarVocabulary, end_tag: str = ""
) -> tuple[str, set[int], bool]:
    """Return the Lark, the tokens that the grammar names, and whether a rule can never end.

    As in llama.cpp, no text may match a named token. `root ::= "a" root` never ends.
    Nothing may follow an `end_tag`, though only a grammar without recursion can be held to that.
    """
    rules = rewriting.without_tail_recursion(parse(source, vocabulary.tokens))
    spans = tree.merged(rewriting.named_tokens(rules), len(vocabulary.tokens) - 1)
    named = {token for low, high in spans for token in range(low, high + 1)}
    rules = rewriting.with_disjoint_tokens(
        rules, len(vocabulary.tokens), vocabulary.special_token_ids, vocabulary.end_tokens
    )
    lexemes = Lexemes(rules)
    return _LarkWriter(rules, lexemes).lark(end_tag), named, _is_endless(rules, lexemes)


class _LarkWriter:
    """Writes each group on a line of its own, under a generated name.

    llguidance limits the nesting of parentheses, and reads meaning into the case of a name.
    """

    def __init__(self, rules: Rules, lexemes: Lexemes) -> None:
        self._rules, self._lexemes = rules, lexemes
        self._names: dict[tuple[str, str], str] = {}
        self._written: dict[tuple[str, Node], str] = {}
        self._texts: dict[str, str] = {}  # By terminal, for those that match only one text.
        self._called, self._pending = {"root": "start"}, ["root"]

    def lark(self, end_tag: str) -> str:
        for name in self._lexemes.regular_rules:  # In this order, no reference is followed far.
            self._terminal(self._rules[name])
        lines = []
        if end_tag and (root := self._rules["root"]) in self._lexemes:
            past_the_tag = f"/(?s:.*){regex_to_lark(re.escape(end_tag))}(?s:.+)/"
            lines.append(f"start: WHOLE\nWHOLE: {self._terminal(root)} & ~{past_the_tag}")
            self._pending.clear()
        while self._pending:
            name = self._pending.pop()
            lines.append(f"{self._called[name]}: {self._rule(self._rules[name])}")
        lines += (f"{name}: {body}" for (_, body), name in self._names.items())
        return "\n".join(lines)

    def _rule(self, node: Node) -> str:
        if node in self._lexemes:
            return self._terminal(node)
        if isinstance(node, tree.TokenSet):
            return f"<[{','.join(f'{low}-{high}' for low, high in node.ranges)}]>"
        if isinstance(node, RuleRef):
            if node.name not in self._called:
                self._called[node.name] = f"rule{len(self._called)}"
                self._pending.append(node.name)
            return self._called[node.name]
        return self._group("group", node, self._lexemes.parts(node), self._rule)

    def _terminal(self, node: Node) -> str:
        if isinstance(node, tree.Text):
            self._texts[name := literal(node.text)] = node.text
            return name
        if isinstance(node, tree.CharClass):
            spans = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges)
            name = self._name("LEXEME", f"/[{spans}]/")
            if (first := node.ranges[0][0]) == node.ranges[-1][1]:
                self._texts[name] = chr(first)
            return name
        if isinstance(node, RuleRef):
            if ("LEXEME", node) not in self._written:
                self._written["LEXEME", node] = self._terminal(self._rules[node.name])
            return self._written["LEXEME", node]
        return self._group("LEXEME", node, tree.children(node), self._terminal)

    def _group(self, kind: str, node: Node, parts: list[Node], write: Callable[[Node], str]) -> str:
        if (kind, node) not in self._written:
            separator = " | " if isinstance(node, Alternatives) else " "
            body = separator.join(names := list(map(write, parts))) or '""'
            if isinstance(node, Repeat):
                body += f"{{{node.least},{node.most or ''}}}"
            if kind == "LEXEME" and (text := self._only_text(node, names)) is not None:
                # llguidance panics on alternatives that spell one text in different pieces.
                body = literal(text)
                self._texts[self._name(kind, body)] = text
            self._written[kind, node] = self._name(kind, body)
        return self._written[kind, node]

    def _only_text(self, node: Node, parts: list[str]) -> str | None:
        """Return the one text that a group of these terminals matches, if it is that simple."""
        texts = [self._texts[part] for part in parts if part in self._texts]
        if len(texts) < len(parts) or sum(map(len, texts)) > _MAX_JOINED_LENGTH:
            return None
        if isinstance(node, Alternatives):
            return texts[0] if len(set(texts)) == 1 else None
        repeats = isinstance(node, Repeat) and (node.least, node.most) != (1, 1)
        return None if repeats else "".join(texts)

    def _name(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}{len(self._names)}")


def _is_endless(rules: Rules, lexemes: Lexemes) -> bool:
    ending = set(lexemes.regular_rules)

    def can_end(node: Node) -> bool:
        if isinstance(node, RuleRef):
            return node.name in ending
        if isinstance(node, Repeat) and not node.least:
            return True
        return (any if isinstance(node, Alternatives) else all)(map(can_end, tree.children(node)))

    while True:
        known = len(ending)
        for name in reversed(rules):  # The parser lists a rule before those that it uses.
            if name not in ending and can_end(rules[name]):
                ending.add(name)
        if len(ending) == known:
            return known < len(rules)
