"""This package runs programs on the host's ExecuTorch runtime or a plugin's runner, here or in a child process."""
