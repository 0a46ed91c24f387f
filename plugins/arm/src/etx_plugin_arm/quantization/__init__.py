"""The quantizer, and the integer arithmetic of TOSA's tables and rescales."""
