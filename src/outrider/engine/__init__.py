"""The step loop, its scheduler and the state of each request."""
