"""A model with its state on a back end: tokens in, logits out."""
