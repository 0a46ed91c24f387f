"""A quantized graph that can be run on the samples, with or without its rounding, and given other weights."""
