"""How far long work has come, and showing that."""
