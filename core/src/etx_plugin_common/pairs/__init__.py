"""Complex values as pairs of real tensors. These functions are traced, by ``common/complex`` and ``common/dft``."""
