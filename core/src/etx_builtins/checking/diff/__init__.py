"""``etx diff``: compare two saved programs."""
