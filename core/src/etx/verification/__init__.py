"""Verification runs the bytes that will be saved, and compares their outputs with those of the float model."""
