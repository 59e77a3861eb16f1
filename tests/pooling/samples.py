import numpy as np

from outrider.frontend.pooling import EmbedRequest, RerankRequest
from tests.support.checkpoints import CORPUS

QUERY = "When does the herd cross?"
# They lie on both sides of a span, of a chunk of keys, and of a pass.
TEXTS = ["the", "Rivers, 42 of them!", CORPUS, CORPUS[40:] * 3, CORPUS * 7, "they wait"]


def vectors(service, texts=TEXTS, **options):
    return service.run(EmbedRequest(texts=texts, **options)).values


def ids(service, texts=TEXTS, **options):
    return [x.tokens.tolist() for x in service.run(EmbedRequest(texts=texts, **options)).inputs]


def reranked(service, documents=TEXTS, query=QUERY, **options):
    return service.run(RerankRequest(pairs=[(query, each) for each in documents], **options))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
