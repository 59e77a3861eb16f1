"""Reads the models that Ollama has downloaded, where they lie."""
