"""From what the user named to a flat ``ExportedProgram`` for each method."""
