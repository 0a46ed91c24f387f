"""This package computes what a MIL program gives, on a machine that has no Core ML."""
