"""Express operators in terms of other operators. ``common/missing-kernels`` traces this code."""
