"""``etx bundle``: a folder that a person can use at once, for each kind of target."""
