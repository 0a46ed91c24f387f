"""This package holds every private name, message and patch of another library that the core relies on.

Each library has its own modules. ``core/tests/compat`` has a test for each name, which fails when the library moves it.
"""
