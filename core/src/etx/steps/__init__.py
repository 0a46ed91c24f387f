"""This package holds the steps of an export. Each takes what it needs, and returns what it made."""
