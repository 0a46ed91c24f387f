"""``etx bundle`` writes a folder that is ready to build. Each kind of target has a module here."""
