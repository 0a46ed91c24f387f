"""One pass in each file. Each has ``run(program, context)``, which returns a ``PassResult``."""
