"""Verification on sequences of calls: of a generating program, and of methods that share state."""
