"""One decoder, written against `Ops`, and the families that configure it."""
