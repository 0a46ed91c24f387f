"""This package does PT2E quantization: calibration or training, and then conversion."""
