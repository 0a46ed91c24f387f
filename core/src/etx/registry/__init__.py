"""Find plugins, and resolve the names of their recipes and passes."""
