"""``etx bundle``."""
