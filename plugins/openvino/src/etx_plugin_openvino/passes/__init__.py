"""One pass in each file, which has ``run(program, context)``."""
