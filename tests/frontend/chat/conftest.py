import pytest

from outrider.structured_output.source import GrammarSource
from outrider.structured_output.translation import translate
from outrider.structured_output.vocabulary import GrammarVocabulary
from outrider.text.tokenizer import Tokenizer
from tests.support.checkpoints import END_TOKEN, train_tokenizer
from tests.support.marked_chats import CHATS


@pytest.fixture(scope="module")
def matcher_for():
    """Compiled in this process, since the child that guards a server takes long to start."""
    backend = train_tokenizer()
    backend.add_special_tokens(list(CHATS["Gemma 4"].marks))
    tokenizer = Tokenizer(backend, [END_TOKEN], {}, None)
    vocabulary = GrammarVocabulary(
        tokenizer.pieces, tokenizer.special, tokenizer.end_tokens, tokenizer.encode_verbatim
    )
    lltokenizer = vocabulary.tokenizer()

    def compiled(lark, parts):
        matcher = translate(GrammarSource(lark, parts, ""), vocabulary).matcher(lltokenizer)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    compiled.tokenizer = tokenizer
    return compiled
