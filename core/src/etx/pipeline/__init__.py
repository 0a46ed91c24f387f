"""This package runs the whole export. ``run`` has the order of the steps, and ``report`` writes the manifest."""
