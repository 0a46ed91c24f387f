"""Run ExecuTorch's own operator suite through a recipe."""
