"""This package describes, reads and writes a saved program: its signature, its manifest and its files."""
