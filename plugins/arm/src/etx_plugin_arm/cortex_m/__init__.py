"""Microcontrollers without an NPU, on ExecuTorch's operators for CMSIS-NN."""
