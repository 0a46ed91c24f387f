"""One module for each scheme. Each has ``load(reference, options, context)``."""
