"""Compute with complex values as pairs of real tensors. ``common/complex`` and ``common/dft`` trace this code."""
