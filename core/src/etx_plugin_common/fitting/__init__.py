"""How weights, biases and ranges are chosen from the samples."""
