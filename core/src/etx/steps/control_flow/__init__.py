"""Branches and loops: their forms, cutting their bodies out, and taking those through the steps."""
