"""From the ATen dialect to the program's bytes."""
