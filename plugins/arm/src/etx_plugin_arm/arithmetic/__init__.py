"""The integer arithmetic of TOSA's tables and rescales."""
