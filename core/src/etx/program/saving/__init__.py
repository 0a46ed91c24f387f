"""etx writes a user's files only through this package: over files of the same kind, and all of a set or none."""
