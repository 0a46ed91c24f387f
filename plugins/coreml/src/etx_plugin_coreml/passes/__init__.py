"""Each file has one pass, as ``run(program, context)``."""
