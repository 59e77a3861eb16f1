"""How each family of models writes a tool call: a grammar that holds it to that, and a reader."""
