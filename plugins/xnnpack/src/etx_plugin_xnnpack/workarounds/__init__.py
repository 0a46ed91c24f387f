"""What ExecuTorch or XNNPACK gets wrong. Each has a test that fails once they have mended it."""
