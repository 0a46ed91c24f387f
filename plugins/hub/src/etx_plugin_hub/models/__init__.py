"""One module or package for each scheme. Each has ``load(reference, options, context)``."""
