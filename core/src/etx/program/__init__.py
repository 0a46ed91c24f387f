"""A saved program: its signature, its manifest, and its files."""
