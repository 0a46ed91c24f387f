"""The commands that work on a saved program, and ``etx doctor``."""
