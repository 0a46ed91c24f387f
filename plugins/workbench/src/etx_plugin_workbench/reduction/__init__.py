"""Shrink a failing export to the smallest part that fails."""
