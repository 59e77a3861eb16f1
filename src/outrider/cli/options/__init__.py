"""What each command accepts, and its --help. Nothing slow is imported for that."""
