"""What the passes that fit a quantized graph to samples have in common."""
