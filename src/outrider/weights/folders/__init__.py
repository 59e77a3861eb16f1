"""Hugging Face folders, with their weights in safetensors or in PyTorch's own format."""
