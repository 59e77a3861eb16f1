"""Runs a local caller's requests together, and gives their replies in the Python API's forms."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue

from outrider.api.errors import RequestError
from outrider.api.results import Chunk, Completion, ToolCall, join_chunks
from outrider.engine.loop import EngineLoop
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import OutputProcessor
from outrider.frontend.requests import GenerateRequest
from outrider.sequence.request import EngineOutput, EngineRequest, Failure
from outrider.structured_output.source import GrammarSource
from outrider.text.tokenizer import Tokenizer


class ChunkMaker:
    """Turns the engine's outputs for one prompt into chunks. A reply's last has its tool calls."""

    def __init__(self, request: EngineRequest, shape: ReplyShape, tokenizer: Tokenizer) -> None:
        self._processor = OutputProcessor([request], shape, tokenizer)
        self._scores_prompt = request.options.prompt_logprobs is not None
        self._calls = defaultdict[int, list[list[str]]](list)

    def chunk(self, given: EngineOutput) -> Chunk:
        output = self._processor.process(given)
        calls = self._calls[output.index]
        for kind, text in output.parts:
            if kind == "call":
                calls.append([text])
            elif kind == "arguments":
                calls[-1].append(text)
        finished = [
            ToolCall(id=f"call_{secrets.token_hex(16)}", name=name, arguments="".join(arguments))
            for name, *arguments in (calls if output.finish else ())
        ]
        scores = (None, *output.prompt_logprobs) if output.first and self._scores_prompt else ()
        return replace(
            output.chunk, index=output.index, tool_calls=tuple(finished), prompt_logprobs=scores
        )


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Say which of `count` prompts an error is about, if there are several."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"prompt {index}: {error}",)
        raise


def complete(
    frontend: Frontend,
    loop: EngineLoop,
    requests: Sequence[GenerateRequest],
    advance: Callable[[int], None] = lambda _: None,
) -> list[Completion]:
    """Complete requests of one prompt each. None starts unless all are valid."""
    prepared, shapes, groups = _prepared(frontend, requests)
    tokenizer, queue = frontend.model.tokenizer, SimpleQueue[tuple[int, EngineOutput | Failure]]()
    makers = [ChunkMaker(*each, tokenizer) for each in zip(prepared, shapes, strict=True)]
    chunks = [[list[Chunk]() for _ in range(each.options.choices)] for each in prepared]
    # For each group, the prompt and the choice of each of its replies.
    places = [[(i, choice) for i in group for choice in range(len(chunks[i]))] for group in groups]
    unfinished = {index: len(choices) for index, choices in enumerate(chunks)}

    def listen(group: int, output: EngineOutput | Failure) -> None:
        queue.put((group, output))

    with contextlib.ExitStack() as stack:
        submissions = []
        for number, group in enumerate(groups):
            own = [prepared[index] for index in group]
            submissions.append(loop.engine.make_sequences(own, partial(listen, number)))
            stack.callback(submissions[-1].cancel)
        loop.submit(chain(*submissions))
        while unfinished:
            number, output = queue.get()
            if not isinstance(output, EngineOutput):
                failed = (n for n, each in enumerate(submissions[number].sequences) if each.failed)
                with naming_prompt(places[number][next(failed, 0)][0], len(requests)):
                    raise output
            index, choice = places[number][output.index]
            chunks[index][choice].append(makers[index].chunk(replace(output, index=choice)))
            unfinished[index] -= output.ending is not None
            if not unfinished[index]:
                del unfinished[index]
                advance(1)
    return [
        join_choices(own, request, each)
        for own, request, each in zip(chunks, requests, prepared, strict=True)
    ]


def join_choices(
    chunks: Sequence[Sequence[Chunk]], request: GenerateRequest, prepared: EngineRequest
) -> Completion:
    """Join each choice's chunks. The first choice's completion holds the others."""
    text, tokens = request.prompts[0], tuple(prepared.prompt)
    first, *others = (
        replace(
            join_chunks(own),
            prompt=text if isinstance(text, str) else None,
            prompt_token_ids=tokens,
        )
        for own in chunks
    )
    return replace(first, others=tuple(others))


def _prepared(
    frontend: Frontend, requests: Sequence[GenerateRequest]
) -> tuple[list[EngineRequest], list[ReplyShape], list[list[int]]]:
    """Prepare the requests, and group their indexes. Those with one grammar share its worker."""
    prepared, shapes = [], []
    groups, grammars = defaultdict[object, list[int]](list), dict[object, GrammarSource]()
    for index, request in enumerate(requests):
        with naming_prompt(index, len(requests)):
            [one], shape, grammar = frontend.prepare_but_grammar(request)
        key = None
        if grammar:
            key = (
                grammar.lark,
                (*grammar.parts.items(),),
                one.params.cache_salt,
                one.options.choices,
            )
            grammars.setdefault(key, grammar)
        prepared.append(one)
        shapes.append(shape)
        groups[key].append(index)
    for each, grammar in grammars.items():
        with naming_prompt(groups[each][0], len(requests)):
            constrained = frontend.constrain_now([prepared[i] for i in groups[each]], grammar)
        for index, one in zip(groups[each], constrained, strict=True):
            prepared[index] = one
    return prepared, shapes, [*groups.values()]
