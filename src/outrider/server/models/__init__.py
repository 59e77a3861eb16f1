"""The models that a server offers: their names, their shares of memory, loading and unloading."""
