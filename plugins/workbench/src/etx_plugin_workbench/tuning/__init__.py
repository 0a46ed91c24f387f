"""The search behind ``etx tune``."""
