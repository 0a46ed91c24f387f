"""These modules find what float16 would do to a graph, by running it on samples."""
