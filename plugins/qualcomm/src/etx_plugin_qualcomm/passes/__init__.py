"""These modules are the plugin's named passes, one to a file."""
