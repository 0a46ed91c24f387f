"""Arm's compilers, Vela and the VGF converter: finding them, running them, and what they gave."""
