"""Checkpoints as people store them: hub repositories, Hugging Face folders and GGUF files."""
