"""These modules turn an Edge graph into partitions, and each partition into a graph of QNN's operators."""
