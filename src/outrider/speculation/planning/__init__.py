"""What is decided in each step: whom to ask for guesses, and which guesses to verify."""
