"""Keeps the place of a copy from step to step, and finds it again after an edit."""

from dataclasses import dataclass

from outrider.jit.flow import Variable, repeat_while, true_lanes, when
from outrider.jit.values import Value, maximum, minimum, select
from outrider.speculation.drafters.lookup.kernels.layout import (
    EDIT_WINDOW,
    LookupSources,
    TextView,
    match_length,
)

# Places are scored in tokens of distance from where the copy was expected to resume.
_SCORE_PER_MATCHED_TOKEN = 12
# What a place near the edit has over one found anywhere else.
_SCORE_FOR_BEING_NEAR = 30
_NO_SCORE = -(1 << 20)


@dataclass(frozen=True)
class CopyCursor:
    """The `run` tokens before `place` in a source are those before `reached` in the text.

    A run of 0 means that there is no copy.
    """

    place: Variable
    reached: Variable
    run: Variable

    @classmethod
    def load(cls, text: TextView, field: int, sources: LookupSources) -> "CopyCursor":
        place, reached, run = (text[field + offset] for offset in range(3))
        # The memory of replies may have shrunk since the last step.
        run = select(sources.tokens_after(place) < 0, 0, run)
        return cls(Variable(place), Variable(reached), Variable(run))

    def store(self, text: TextView, field: int) -> None:
        for offset, value in enumerate(self.values()):
            text[field + offset] = value

    def values(self) -> tuple[Value, Value, Value]:
        return self.place.value, self.reached.value, self.run.value

    def move(self, place: Value, reached: Value, run: Value) -> None:
        self.place.value, self.reached.value, self.run.value = place, reached, run

    def follow(self, text: TextView, end: Value, sources: LookupSources) -> None:
        """Advance for as long as the text goes on copying."""

        def agrees() -> Value:
            place, reached, _ = self.values()
            return (reached < end) & sources.pointer(place)[0].equals(text.words[reached])

        with when(self.run.value > 0), repeat_while(agrees):
            self.move(*(value + 1 for value in self.values()))


def resume(
    copy: CopyCursor, text: TextView, end: Value, sources: LookupSources, matched_elsewhere: Value
) -> tuple[Value, Value, Value]:
    """Search for the text's last tokens in the source, just beyond where the two parted.

    Return the likeliest place to go on from, its match, and whether it beats a match elsewhere.
    """
    parted, written = copy.place.value, end - copy.reached.value
    source = sources.pointer(parted)
    # One token that matches nothing has most likely replaced one token.
    replaced = written.equals(1) & (sources.tokens_after(parted) > 1)
    best_skip, best_matched = Variable(1), Variable(0)
    best_score = Variable(select(replaced, 0, _NO_SCORE))

    for skip in true_lanes((source + -1).load(EDIT_WINDOW).equals(text.words[end - 1])):
        with when(skip < sources.tokens_after(parted)):
            matched = match_length(source + skip, text.words + end)
            from_insertion, from_replacement = maximum(skip - matched, 0), abs(skip - written)
            distance = minimum(from_insertion, from_replacement) + (written >> 2)
            score = matched * _SCORE_PER_MATCHED_TOKEN - distance
            with when(score > best_score.value):
                best_skip.value, best_matched.value, best_score.value = skip, matched, score
    wins = best_score.value + _SCORE_FOR_BEING_NEAR > matched_elsewhere * _SCORE_PER_MATCHED_TOKEN
    return parted + best_skip.value, best_matched.value, wins
