"""This package estimates and shows the progress of long work."""
