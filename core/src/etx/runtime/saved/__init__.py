"""What the commands do with a saved program: read it, run it on files, time it, and take its known answers."""
