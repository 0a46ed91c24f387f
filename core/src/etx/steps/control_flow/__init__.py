"""Branches and loops: finding their bodies, taking those through the steps, and putting them back."""
