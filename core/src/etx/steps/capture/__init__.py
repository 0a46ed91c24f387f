"""Capture turns the model that the user named into a flat ``ExportedProgram`` for each method."""
