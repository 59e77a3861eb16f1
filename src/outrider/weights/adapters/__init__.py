"""Reads LoRA adapters, from PEFT's folders and from GGUF files."""
