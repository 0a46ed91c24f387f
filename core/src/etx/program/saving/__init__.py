"""The one way in which etx writes a user's files: only over files of the same kind, and all of a set or none."""
