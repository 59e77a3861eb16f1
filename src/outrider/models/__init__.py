"""One decoder, written against `Ops`, the parts that it is made of, and the model families."""
