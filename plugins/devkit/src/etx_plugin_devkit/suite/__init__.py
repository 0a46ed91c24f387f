"""ExecuTorch's own operator suite, run through a recipe."""
