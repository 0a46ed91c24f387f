"""Run the VGF files of a saved program on Arm's emulation layer for Vulkan."""
