"""This package reads samples from files, and fits them to a method's inputs."""
