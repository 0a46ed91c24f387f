"""These modules call Qualcomm's compiler and simulator, always in a child process."""
