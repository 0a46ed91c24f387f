"""Run a program on a phone."""
