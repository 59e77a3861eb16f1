"""The state of `outrider chat`, and the commands that change it."""

from argparse import Namespace
from dataclasses import replace

from outrider.api.errors import RequestError
from outrider.api.params import SamplingParams, given_fields
from outrider.api.suggestions import did_you_mean
from outrider.frontend.chat.conversation import Conversation, Message, effort_arguments

_NUMBERS = {
    **dict.fromkeys(("max_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), float),
}
_TEXTS = ("system", "reasoning_effort")
_SETTINGS = (*_NUMBERS, "speculation", *_TEXTS)
_COMMANDS = {
    "/help": "show this list",
    "/clear": "start a new conversation",
    "/set": "show the settings; /set NAME VALUE changes one, and /set NAME resets it",
    "/exit": "leave, as Ctrl-D does",
}
# As Ollama and other chat programs spell them.
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}


def command_in(turn: str) -> str | None:
    """Return the command that a turn begins with. A path such as /etc/hosts is no command."""
    word = turn.split(maxsplit=1)[0].lower()
    word = _ALIASES.get(word, word)
    return (
        word if word[0] == "/" and word.count("/") == 1 and did_you_mean(word, _COMMANDS) else None
    )


class ChatSession:
    """Holds the `messages` after the system's, and the sampling `params`."""

    def __init__(self, arguments: Namespace, params: SamplingParams) -> None:
        self.messages: list[Message] = []
        self.params = self._first_params = params
        self._first_texts = {name: getattr(arguments, name) for name in _TEXTS}
        self._texts = dict(self._first_texts)

    def asking(self, turn: str) -> Conversation:
        system = self._texts["system"]
        opening = [{"role": "system", "content": system}] if system else []
        return Conversation(
            messages=[*opening, *self.messages, {"role": "user", "content": turn}],
            template_arguments=effort_arguments(self._texts["reasoning_effort"]),
        )

    def remember(self, turn: str, reply: str) -> None:
        self.messages += [
            {"role": "user", "content": turn},
            {"role": "assistant", "content": reply},
        ]

    def obey(self, command: str, turn: str) -> list[str]:
        """Carry out any command but /exit, and return the lines that answer it."""
        if command == "/help":
            return [f"{name:<7} {meaning}" for name, meaning in _COMMANDS.items()]
        if command == "/clear":
            self.messages = []
            return []
        if command != "/set":
            raise RequestError(f"{command} is not a command{did_you_mean(command, _COMMANDS)}")
        if not (words := turn.split(maxsplit=2)[1:]):
            return [*map(self._shown, _SETTINGS)]
        name = words[0].lstrip("-").replace("-", "_")
        self._set(name, words[1].strip() if words[1:] else None)
        return [self._shown(name)]

    def _set(self, name: str, text: str | None) -> None:
        if name in self._texts:
            self._texts[name] = self._first_texts[name] if text is None else text
            return
        if name not in _SETTINGS:
            hint = did_you_mean(name, _SETTINGS) or "; /set lists them"
            raise RequestError(f"{name} is not a setting{hint}")
        kind = _NUMBERS.get(name, str)
        try:
            value = getattr(self._first_params, name) if text is None else kind(text)
        except ValueError:
            number = "a whole number" if kind is int else "a number"
            raise RequestError(f"{name} must be {number}, not {text!r}") from None
        self.params = replace(self.params, **{name: value})

    def _shown(self, name: str) -> str:
        value = (given_fields(self.params) | self._texts).get(name)
        return f"{name:<19} {'(default)' if value is None else value}"
