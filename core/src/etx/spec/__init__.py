"""This package holds the plugin contract: the hooks, and the records that plugins exchange with the core."""
