"""Reuse an earlier export when nothing that could change it has changed."""
