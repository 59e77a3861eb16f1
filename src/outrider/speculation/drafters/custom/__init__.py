"""Users' own drafters: found by name, run under guard, and checked without a model."""
