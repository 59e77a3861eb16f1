"""Openings from which a model invents varied questions for itself."""

import random
from collections.abc import Sequence

# The model finishes each of these as a user's message. {} stands for a word from its vocabulary,
# which keeps it from returning to its few favourite subjects.
_OPENINGS = (
    *("", "", "", "", "What", "How", "Why", "Which", "Can you", "Please", "I'm", "I have", "If"),
    *("What are the", "How does", "How can I", "Is {}", "Regarding {},", "I'm interested in {}"),
    *("Explain {}", "Explain how", "Describe the", "Compare {} and", "Tell me about {}", "Discuss"),
    *("Give me", "List", "Suggest", "Help me with {}", "My", "Plan", "Design a", "Evaluate"),
    *("Write a", "Write about {}", "Write a story about {}", "Write a poem about {}", "Draft a"),
    *("Write an email about {}", "Write an article on {}", "Imagine you are", "Act as a"),
    *("Write a function that", "Write a Python program to", "Write code for {}", "Implement"),
    *("Solve", "Find the", "Calculate", "A", "There are", "Suppose", "Given", "Translate"),
    *('Rewrite this: "The {}', 'Summarize this: "The {}', "Return JSON for", "Classify these:"),
)
_SHORTEST_WORD = 5


class Openings:
    def __init__(self, pieces: Sequence[bytes], dice: random.Random) -> None:
        self._dice = dice
        spaced = (piece[1:].decode(errors="replace") for piece in pieces if piece.startswith(b" "))
        self._words = [word for word in spaced if word.isalpha() and len(word) >= _SHORTEST_WORD]

    def draw(self) -> str:
        word = self._dice.choice(self._words or ["this"])
        return self._dice.choice(_OPENINGS).format(word)
