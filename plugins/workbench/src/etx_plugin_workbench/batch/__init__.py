"""``etx batch``: many exports from one file."""
