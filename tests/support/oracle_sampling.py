"""The distribution that transformers samples from."""

import torch
from transformers.generation import logits_process as oracle


def oracle_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    if top_k:
        scores = oracle.TopKLogitsWarper(top_k)(None, scores)
    scores = oracle.MinPLogitsWarper(min_p)(None, oracle.TopPLogitsWarper(top_p)(None, scores))
    return scores.softmax(-1)[0].numpy()
