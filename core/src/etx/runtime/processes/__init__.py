"""This package starts child processes, calls functions in them, and stops them with all that they started."""
