"""This package holds the private names and the patches of other libraries that the workarounds rely on."""
