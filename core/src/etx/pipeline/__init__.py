"""The export pipeline: `run` has the order, and each step is a plain function in the file of its name."""
