"""These modules choose the integer type and the range of each tensor."""
