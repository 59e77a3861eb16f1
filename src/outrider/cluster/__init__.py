"""Several replicas of a model behind one endpoint, on Ray Serve."""
