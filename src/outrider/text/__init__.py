"""Text to tokens and back: tokenizers, the detokenizer, stop strings and infill prompts."""
