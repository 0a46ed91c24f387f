"""Samsung's ENN backend: its SDK, what it takes, and partitioning for it."""
