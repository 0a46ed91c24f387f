"""One pass in each file. A named one has ``run(program, context)``, which returns a ``PassResult``."""
