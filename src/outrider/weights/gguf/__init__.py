"""GGUF files: their headers, their parts, and the choice among several."""
