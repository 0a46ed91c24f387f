"""Choose weights, biases and ranges from the samples."""
