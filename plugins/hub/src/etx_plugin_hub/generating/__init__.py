"""Generate with a saved program: ``etx generate``, and the same from Python."""
