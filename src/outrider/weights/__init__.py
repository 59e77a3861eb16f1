"""Checkpoints as people store them: hub repositories, safetensors folders and GGUF files."""
