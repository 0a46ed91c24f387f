"""This package holds what an export works on: the request, its plan, its methods and their samples."""
