"""Samples: reading them from files, and fitting them to a method's inputs."""
