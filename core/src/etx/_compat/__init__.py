"""Every private name, message and patch of another library that the core relies on, in a module for each library.

``core/tests/compat`` has a test for each, which fails when the library moves it.
"""
