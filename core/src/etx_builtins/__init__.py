"""The features that ship with the core. Each package here is a plugin, and its ``__init__.py`` lists its hooks.

They are found through entry points, and join an export through the public hooks. Unlike other plugins they may import
the core's private modules, since they are released with it. The core never imports them.
"""
