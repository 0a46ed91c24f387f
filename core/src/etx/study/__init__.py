"""``etx.Draft``, and what serves only it."""
