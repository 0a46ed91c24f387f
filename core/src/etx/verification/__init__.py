"""Verification: run the bytes that will be saved, and compare them with the float model."""
