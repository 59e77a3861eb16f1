"""The sources of guesses, behind one interface."""
