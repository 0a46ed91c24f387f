"""Operators in terms of others. These functions are traced, by ``common/missing-kernels``."""
