"""Builds a tokenizer from a folder's files or from a GGUF file's metadata."""
