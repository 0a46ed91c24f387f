"""Simulate a quantized graph on the samples, with or without its rounding, and with changed weights."""
