"""The quantizer, and the operators that it is taught."""
