"""A loaded model as one object, shared by the Python API, the server and the benchmark."""
