"""Lowering takes a graph from the ATen dialect to the program's bytes."""
